"""The temporaries inside a composite operator, which is recorded whole but takes memory piece by piece."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from analyzer.trace.describe import Operator, operator_of
from analyzer.trace.modes import dispatch_mode
from analyzer.trace.sandbox import is_dense
from analyzer.trace.values import flat_tensors

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
CONVOLUTIONS = ("aten::conv1d", "aten::conv2d", "aten::conv3d")
_WORTH_COUNTING = 1 << 20
Runner = Callable[[Operator, tuple, dict[str, Any]], tuple[Any, int]]  # gives the result, and bytes of temporaries


def has_kernel(func: Any, key: Any) -> bool:
    try:
        return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
    except RuntimeError:  # a TorchScript primitive, which the dispatcher does not have
        return False


def has_pieces(operator: Operator) -> bool:
    """Whether a real run takes this operator apart, into pieces that may need memory of their own."""
    name, func = operator.name, operator.func
    if "view" in operator.tags or not name.startswith("aten::") or name.startswith("aten::conv"):
        return False
    return has_kernel(func, COMPOSITE) and not has_kernel(func, "CPU")


def run_plainly(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run an operator for real. A jagged tensor may know only its pieces, having never seen it below autograd."""
    try:
        return operator.func(*args, **kwargs)
    except NotImplementedError:
        if not has_kernel(operator.func, COMPOSITE):
            raise
        return operator.func._op_dk(COMPOSITE, *args, **kwargs)


def metered(operator: Operator, args: tuple, kwargs: dict[str, Any], run: Runner) -> tuple[Any, int]:
    """The result, and the most that was alive on top of it. ``run`` runs each piece."""
    meter = _Meter(args, run)
    with dispatch_mode(meter):
        result = operator.func._op_dk(COMPOSITE, *args, **kwargs)
    return result, max(meter.peak - meter.alive, 0)


class _Meter:
    def __init__(self, args: tuple, run: Runner) -> None:
        self.alive = self.peak = 0
        self._run = run
        self._seen = {tensor.untyped_storage()._cdata for tensor in flat_tensors(args)}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        result, scratch = self._run(operator, args, kwargs or {})
        for tensor in flat_tensors(result):
            storage = tensor.untyped_storage() if is_dense(tensor) else None
            if storage is not None and storage._cdata not in self._seen:
                self._seen.add(storage._cdata)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes()).atexit = False
        if operator.name != "aten::add":  # a bias, which torch adds in place when no mode is watching
            self.peak = max(self.peak, self.alive + scratch)
        return result

    def _free(self, key: int, nbytes: int) -> None:
        self._seen.discard(key)
        self.alive -= nbytes


def recurrent_scratch(operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    """A layer projects all its inputs at once, and keeps each step's output, and the last layer's, until it is done."""
    named = operator.bind(args, kwargs)
    weights, layers, output = named["params"], named["num_layers"], result[0]
    tokens = output.numel() // max(output.shape[-1], 1)
    return (tokens * weights[0].shape[0] + output.numel() * min(layers, 2)) * output.itemsize


def convolution_scratch(operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    """On the CPU, oneDNN computes in a layout of its own: it copies input and weight in, and then the result out."""
    x, weight = args[:2]
    nbytes = max(x.nbytes + weight.nbytes, result.nbytes)
    if nbytes < _WORTH_COUNTING or not (x.is_cpu and x.dim() == weight.dim() and result.is_contiguous()):
        return 0
    threaded, enabled = convolution_settings()
    if not enabled or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return 0
    # Torch's own kernel takes a plain 1x1 convolution of a small batch on one thread, and one small image.
    named, batch, kernel = {**operator.defaults, **operator.bind(args, kwargs)}, x.shape[0], weight.shape[2:][-2:]
    plain = max(*named["stride"], *named["dilation"], *kernel) == 1 and batch < 16 and not threaded
    small = batch == named["groups"] == 1 and x.numel() <= 20480 and (len(kernel) < 2 or min(kernel) <= 3)
    return 0 if plain or small else nbytes


def convolution_settings() -> tuple[bool, bool]:
    """What else decides whether a convolution goes to oneDNN."""
    return torch.get_num_threads() > 1, torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
