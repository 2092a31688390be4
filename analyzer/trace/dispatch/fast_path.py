"""The memory and kernels of torch's fast path for ``nn.MultiheadAttention``, which a traced pass never takes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from analyzer.graph import Node
from analyzer.notes import NoteKind
from analyzer.trace.dispatch.recorder import Executor
from analyzer.trace.operators import operator_of
from analyzer.trace.recording import Recording
from analyzer.trace.torch_internals.cuda_forward import fast_path
from analyzer.trace.torch_internals.modes import no_function_modes, unrecorded

_SIGNATURE = inspect.signature(nn.MultiheadAttention.forward)


def has_fast_path(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(module, nn.MultiheadAttention) for module in modules)


class _Attention(NamedTuple):
    call: int
    first_node: int
    start: int  # in the log of storages
    args: tuple  # of the fast path's operator


class FastPath:
    """A listener. Given a mask, CUDA's fast path holds copies of the score matrix; the usual path is fused."""

    def __init__(self, recording: Recording, executor: Executor, modules: Sequence[nn.Module]) -> None:
        self._recording, self._executor, self._modules = recording, executor, modules
        self._open: _Attention | None = None
        self._fast_layer: tuple[int, int] | None = None  # an encoder layer's call, and a node from within it

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        layer, *callers = self._callers(call)
        if type(layer).forward is not nn.MultiheadAttention.forward:
            return
        a = _SIGNATURE.bind(layer, *args, **kwargs).arguments
        with no_function_modes():
            if not _takes_fast_path(layer, a):
                return
        is_in_encoder_layer = bool(callers) and isinstance(callers[0], nn.TransformerEncoderLayer)
        has_mask, has_padding = a.get("attn_mask") is not None, a.get("key_padding_mask") is not None
        if is_in_encoder_layer or has_mask or has_padding:
            self._recording.note(NoteKind.FAST_PATH)
        drops_padding = len(callers) > 1 and getattr(callers[1], "use_nested_tensor", False)
        is_masked = has_mask or (has_padding and not drops_padding)
        if self._recording.detail:
            self._begin(call, layer, a, is_masked)
            if is_in_encoder_layer and getattr(callers[0], "activation_relu_or_gelu", False):
                self._fast_layer = self._recording.scopes.calls[call].parent, len(self._recording.nodes)
        if is_masked:
            x = a["query"]  # (batch, length, width)
            scores = x.shape[0] * layer.num_heads * x.shape[1] ** 2  # type: ignore[operator]
            # The masked softmax is fused for rows of up to 1,024 scores, and spreads a mask over all the heads.
            copies = [scores * x.itemsize] * (2 if x.shape[1] <= 1024 else 4)
            self._recording.storages.temporary(3 * x.numel() * x.itemsize, *copies, scores * has_mask)

    def left(self, call: int, output: Any) -> None:
        if self._open is not None and self._open.call == call:
            (_, first, start, args), self._open = self._open, None
            with unrecorded():
                kernels = self._executor.kernels_on_gpu(operator_of(fast_path), args, {}, output, start)
            if kernels:
                self._recording.relist(first, kernels)
        elif self._fast_layer is not None and self._fast_layer[0] == call:
            (_, first), self._fast_layer = self._fast_layer, None
            _fuse_activation(self._recording.nodes, first)

    def _begin(self, call: int, layer: Any, a: dict[str, Any], is_masked: bool) -> None:
        x, mask = a["query"], a.get("attn_mask")
        if mask is None and is_masked:
            mask = a["key_padding_mask"]
        weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
        wanted = a.get("need_weights", True), a.get("average_attn_weights", True), int(a.get("attn_mask") is None)
        args = x, x, x, layer.embed_dim, layer.num_heads, *weights, mask, *wanted
        self._open = _Attention(call, len(self._recording.nodes), len(self._recording.storages.log), args)

    def _callers(self, call: int) -> list[nn.Module]:
        """The call's module, and the two that it was called from."""
        found: list[nn.Module] = []
        while call > 0 and len(found) < 3:
            module, call = self._recording.scopes.calls[call]
            found.append(self._modules[module])
        return found


def _fuse_activation(nodes: list[Node], first: int) -> None:
    """An encoder layer's fast path has cuBLAS apply the activation as it writes the product before it."""
    working = [position for position in range(first, len(nodes)) if nodes[position].kernels]
    for before, position in pairwise(working):
        *others, product = nodes[before].kernels
        if product.op.name == "aten::addmm" and nodes[position].op.name in ("aten::relu", "aten::gelu"):
            output = product.outputs[0]._replace(storage=nodes[position].kernels[0].outputs[0].storage)
            nodes[before] = nodes[before]._replace(kernels=(*others, product._replace(outputs=(output,))))
            nodes[position] = nodes[position]._replace(kernels=())
            return


def _takes_fast_path(layer: Any, a: dict[str, Any]) -> bool:
    x = a["query"]
    if layer.training or not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled("cuda"):
        return False
    if not (x is a["key"] is a["value"] and x.dim() == 3 and not x.is_nested and layer.batch_first):
        return False
    is_plain = layer.in_proj_bias is not None and layer.bias_k is None and not layer.add_zero_attn
    needs_gradient = torch.is_grad_enabled() and any(item.requires_grad for item in (x, *layer.parameters()))
    return is_plain and layer.in_proj_weight is not None and layer.num_heads % 2 == 0 and not needs_gradient
