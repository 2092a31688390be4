"""The CPU, which meta tensors pass for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from analyzer.trace.devices.base import Device
from analyzer.trace.torch_internals.dispatcher import onednn_is_enabled
from handles import Op

_CONVOLUTIONS = ("aten::conv1d", "aten::conv2d", "aten::conv3d")
_NORMS = frozenset(
    f"aten::{name}"
    for name in "native_layer_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update".split()
)
_WORTH_COUNTING = 1 << 20
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


class Cpu(Device):
    def kernel_settings(self) -> tuple[bool, bool]:
        return torch.get_num_threads() > 1, _HAS_ONEDNN and onednn_is_enabled()

    def correct_meta_result(self, name: str, arguments: dict[str, Any], result: Any) -> Any:
        """A norm's statistics have the dtype of its parameters, and a batch norm in eval mode returns none."""
        if name not in _NORMS:
            return result
        output, mean, deviation, *rest = result
        holders = (arguments.get(key) for key in ("weight", "bias", "running_mean", "input"))
        dtype = next(tensor.dtype for tensor in holders if tensor is not None)
        shape = mean.shape if arguments.get("training", True) else (0,)
        return output, mean.new_empty(shape, dtype=dtype), deviation.new_empty(shape, dtype=dtype), *rest

    def workspace(self, op: Op, arguments: dict[str, Any], contiguous: bool) -> int:
        """oneDNN convolves in a layout of its own: it copies the input and weight in, and then the result out."""
        if op.name not in _CONVOLUTIONS:
            return 0
        x, weight = op.inputs[:2]
        nbytes = max(x.nbytes + weight.nbytes, op.outputs[0].nbytes)
        if nbytes < _WORTH_COUNTING or len(x.shape) != len(weight.shape) or not contiguous:
            return 0
        threaded, enabled = self.kernel_settings()
        if not enabled or x.dtype not in ("float32", "bfloat16", "float16"):
            return 0
        # Torch's own kernel takes a plain 1x1 convolution of a small batch on one thread, and one small image.
        batch, kernel = x.shape[0], weight.shape[2:][-2:]
        plain = max(*op.args["stride"], *op.args["dilation"], *kernel) == 1 and batch < 16 and not threaded
        small = batch == op.args["groups"] == 1 and x.numel <= 20480 and (len(kernel) < 2 or min(kernel) <= 3)
        return 0 if plain or small else nbytes

    def save_random_state(self) -> Callable[[], object]:
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
