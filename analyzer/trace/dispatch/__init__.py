"""The dispatch tracer: record the operators that reach a dispatch mode, on stand-ins or for real."""
