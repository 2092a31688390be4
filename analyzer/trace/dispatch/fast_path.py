"""The memory of torch's fast path for ``nn.MultiheadAttention`` in eval mode, which a traced pass never takes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from analyzer.notes import NoteKind
from analyzer.trace.recording import Recording
from analyzer.trace.torch_internals.modes import no_function_modes

_SIGNATURE = inspect.signature(nn.MultiheadAttention.forward)


def has_fast_path(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(module, nn.MultiheadAttention) for module in modules)


class FastPath:
    """A listener. Given a mask, CUDA's fast path holds copies of the score matrix; the usual path is fused."""

    def __init__(self, recording: Recording, modules: Sequence[nn.Module]) -> None:
        self._recording, self._modules = recording, modules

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
        if has_mask or (has_padding and not drops_padding):
            x = a["query"]  # (batch, length, width)
            scores = x.shape[0] * layer.num_heads * x.shape[1] ** 2  # type: ignore[operator]
            # The masked softmax is fused for rows of up to 1,024 scores, and spreads a mask over all the heads.
            copies = [scores * x.itemsize] * (2 if x.shape[1] <= 1024 else 4)
            self._recording.storages.temporary(3 * x.numel() * x.itemsize, *copies, scores * has_mask)

    def left(self, call: int, output: Any) -> None:
        pass

    def _callers(self, call: int) -> list[nn.Module]:
        """The call's module, and the two that it was called from."""
        found: list[nn.Module] = []
        while call > 0 and len(found) < 3:
            module, call = self._recording.scopes.calls[call]
            found.append(self._modules[module])
        return found


def _takes_fast_path(layer: Any, a: dict[str, Any]) -> bool:
    x = a["query"]
    if layer.training or not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled("cuda"):
        return False
    if not (x is a["key"] is a["value"] and x.dim() == 3 and not x.is_nested and layer.batch_first):
        return False
    is_plain = layer.in_proj_bias is not None and layer.bias_k is None and not layer.add_zero_attn
    needs_gradient = torch.is_grad_enabled() and any(item.requires_grad for item in (x, *layer.parameters()))
    return is_plain and layer.in_proj_weight is not None and layer.num_heads % 2 == 0 and not needs_gradient
