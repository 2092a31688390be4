"""The jit tracer: a TorchScript trace with real arithmetic. Nothing outside this folder needs one."""
