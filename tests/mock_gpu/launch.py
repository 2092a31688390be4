"""Starts Python on the mock GPU."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tests.mock_gpu.build import DRIVER, library_folder

DEFAULT_SM, DEFAULT_MEMORY = 90, 80 * 2**30
ON_MOCK = "MOCK_GPU_SM" in os.environ
_HERE = Path(__file__).resolve().parent
# These change the allocator's figures, and some libraries set them as they are imported.
_MEMORY_SETTINGS = ("CUBLAS_WORKSPACE_CONFIG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

_Result = TypeVar("_Result")


class ChildError(Exception):
    """What went wrong in the process on the mock: its traceback, or its last output if it crashed."""


def environment(sm: int = DEFAULT_SM, memory: int = DEFAULT_MEMORY) -> dict[str, str]:
    """The variables under which any Python process, and those that it starts, run on the mock."""
    folder = library_folder()
    prefixes = {
        "LD_PRELOAD": [folder / DRIVER],
        "LD_LIBRARY_PATH": [folder],
        "PYTHONPATH": [_HERE / "startup", _HERE.parents[1]],
    }
    return {
        **{name: value for name, value in os.environ.items() if name not in _MEMORY_SETTINGS},
        **{
            name: os.pathsep.join(str(path) for path in (*paths, os.environ.get(name)) if path)
            for name, paths in prefixes.items()
        },
        "MOCK_GPU_SM": str(sm),
        "MOCK_GPU_MEMORY": str(memory),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # cuDNN's graph interface needs far more answers than its older one
        "TORCH_DISABLE_NATIVE_JIT": "1",  # these kernels are launched by libraries with their own copy of the runtime
        "USE_PYTORCH_KERNEL_CACHE": "0",  # which is in the home directory, and shared with real GPUs
    }


def on_mock_gpu(
    function: Callable[..., _Result], *args: Any, sm: int = DEFAULT_SM, memory: int = DEFAULT_MEMORY
) -> _Result:
    """Call a module-level function in a new process on the mock. The result must hold no CUDA tensors.

    ``sm`` is the compute capability, 86 for 8.6, and ``memory`` the bytes of each of the two devices. An exception is
    raised again here, with the child's traceback as its cause.
    """
    with tempfile.TemporaryDirectory() as folder:
        call, answer = Path(folder, "call"), Path(folder, "answer")
        call.write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-X", "faulthandler", "-m", "tests.mock_gpu.child", call, answer]
        done = subprocess.run(command, env=environment(sm, memory), stderr=subprocess.PIPE, text=True, errors="replace")
        if not answer.exists():
            raise ChildError(f"the process on the mock GPU ended with status {done.returncode}:\n{done.stderr}")
        sys.stderr.write(done.stderr)
        result, error, trace = pickle.loads(answer.read_bytes())
    if trace is None:
        return result
    if error is None:
        raise ChildError(trace)
    raise error from ChildError(trace)
