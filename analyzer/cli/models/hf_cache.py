"""The inputs of one decoding step.

The model fills the cache itself, so that its layout is right for any attention: grouped, latent, sliding, or with
recurrent layers between.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.api import analyze
from analyzer.cli.limits import check_tokens
from analyzer.cli.models.tensors import swapped
from analyzer.errors import AnalysisError

_CACHES = ("cache", "past_key_values", "cache_params", "state")  # each is its name in the output and in forward


class _Outline(NamedTuple):
    """A tensor without its data, unless it holds one integer: a cache keeps its length and its window so."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    integers: Any

    @classmethod
    def of(cls, tensor: Tensor) -> _Outline:
        kept = not tensor.is_floating_point() and tensor.numel() == 1
        return cls(tuple(tensor.shape), tensor.dtype, tensor.tolist() if kept else None)

    def tensor(self) -> Tensor:
        if self.integers is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return torch.tensor(self.integers, dtype=self.dtype)


def decoding_step(model: Any, kwargs: dict[str, Any], past: int, *, decodes: bool, real: bool) -> dict[str, Any]:
    """``kwargs`` with a cache of ``past`` tokens. With ``decodes``, there is an encoder, and it has already run."""
    key = "decoder_input_ids" if decodes else "input_ids"
    if key not in kwargs or kwargs[key].dim() != 2:
        raise AnalysisError(f"--past needs {key} of two dimensions; use --batch and --seq in place of --input")
    first = kwargs[key][:, :1].clone()
    step = {**kwargs, "use_cache": True, **({key: first} if decodes else {})}
    check_tokens(len(first), past)
    if not past and not decodes:
        return step
    prompt = {**kwargs, key: first.repeat(1, max(past, 1)), "use_cache": True}
    if not decodes:
        prompt = {name: value for name, value in prompt.items() if name not in ("attention_mask", "position_ids")}
    with torch.no_grad():
        output = dict(model(**prompt)) if real else _shapes_of_output(model, prompt)
    if decodes:
        step = {key: first, "use_cache": True, "encoder_outputs": (output["encoder_last_hidden_state"],)}
    name = next((name for name in _CACHES if output.get(name) is not None), None)
    if name is None:
        raise AnalysisError(f"a {type(model).__name__} returns no cache, so --past does not apply; use --seq")
    return {**step, name: output[name]} if past else step


def _shapes_of_output(model: nn.Module, prompt: dict[str, Any]) -> dict[str, Any]:
    """The output, with meta tensors. A weightless model runs only under the tracer, which keeps no results."""
    outputs = []

    class Prefill(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, **kwargs: Any) -> None:
            outputs.append(swapped(dict(self.model(**kwargs)), Tensor, _Outline.of))

    analyze(Prefill(), (), prompt)
    return swapped(outputs[-1], _Outline, _Outline.tensor)
