"""Two mock GPUs, on which torch's own CUDA code runs over kernels that do nothing.

Kernel choice, device checks, autocast, autograd and the caching allocator are torch's, so operators, dtypes, layouts
and the allocator's figures are as on a GPU. An allocation beyond the device's memory fails as it does there.

Values and times mean nothing, except that a plain copy of up to 1 MiB keeps its values. A size that a kernel works
out, as for ``nonzero``, is therefore wrong too. The context, cuDNN and cuFFT take no memory, and cuDNN's attention is
switched off. cuSOLVER, cuSPARSE, NCCL and Triton are not mocked.

    python -m tests.mock_gpu [--sm 80] [--memory BYTES] ARGS...     runs ``python ARGS...`` on the mock
    on_mock_gpu(function, *args, sm=90, memory=80 * 2**30)          calls a function there, from a test
    scripts/test-gpu                                                runs the tests marked ``gpu`` there
"""

from importlib import metadata

import pytest

from tests.mock_gpu.build import obstacle
from tests.mock_gpu.launch import ON_MOCK, ChildError, on_mock_gpu

__all__ = ["ON_MOCK", "ChildError", "needs_mock_gpu", "needs_modelled_torch", "on_mock_gpu"]

needs_mock_gpu = pytest.mark.skipif(obstacle() is not None, reason=obstacle() or "")
needs_modelled_torch = pytest.mark.skipif(
    not metadata.version("torch").startswith("2.14."),
    reason="cuBLAS's workspace and the optimizers are modelled, to the byte, on torch 2.14",
)
