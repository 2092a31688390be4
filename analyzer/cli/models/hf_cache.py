"""The inputs of one decoding step.

The model fills the cache itself, so that its layout is right for any attention: grouped, latent, sliding, or with
recurrent layers between.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.api import analyze
from analyzer.cli.limits import check_tokens
from analyzer.cli.models.tensors import swapped
from analyzer.errors import AnalysisError
from analyzer.trace.generation.growth import Growth
from analyzer.trace.generation.watch import CACHE_NAMES
from analyzer.trace.tensors import tensors_in

_SHORT = 256  # tokens, up to which a prompt is run whatever it takes
_SAMPLE = 16  # tokens, which fill the window of any convolution over them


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
    if (name := _name_of_cache(output)) is None:
        raise AnalysisError(f"a {type(model).__name__} returns no cache, so --past does not apply; use --seq")
    if past and name == "cache_params" and "cache_position" in inspect.signature(model.forward).parameters:
        step["cache_position"] = torch.tensor([past], device=first.device)  # such a cache does not know its length
    return {**step, name: output[name]} if past else step


def _shapes_of_output(model: nn.Module, prompt: dict[str, Any]) -> dict[str, Any]:
    """The output, with meta tensors. A weightless model runs only under the tracer, which keeps no results."""
    outputs = []

    class Prefill(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, **kwargs: Any) -> None:
            is_long = "decoder_input_ids" not in kwargs and kwargs["input_ids"].shape[1] > _SHORT
            output = (is_long and _with_grown_cache(self.model, kwargs)) or self.model(**kwargs)
            outputs.append(swapped(dict(output), Tensor, _Outline.of))

    analyze(Prefill(), (), prompt)
    return swapped(outputs[-1], _Outline, _Outline.tensor)


def _with_grown_cache(model: Any, prompt: dict[str, Any], sample: int = _SAMPLE) -> Any:
    """The output of a recurrent or hybrid model for a long prompt, from two short ones. None for any other model.

    Without their kernels, recurrent layers loop over a prompt's tokens or chunks, which takes minutes to trace. They
    show by a state that does not grow. The rest of the cache is grown, once any sliding window is full.
    """
    ids, growth, sizes = prompt["input_ids"], Growth(states_needed=2), []
    for length in (sample - 1, sample):
        output = model(**{**prompt, "input_ids": ids[:, :length]})
        if (name := _name_of_cache(output)) is None:
            return output
        growth.observe(state := {"cache": output[name]})
        sizes.append([x.numel() for x in tensors_in(state, objects=True) if x.is_floating_point()])
    is_constant = [short == long for short, long in zip(*sizes) if long]
    if not any(is_constant) or not growth.is_steady(state):
        return None
    windows = [getattr(layer, "sliding_window", None) or 0 for layer in getattr(state["cache"], "layers", ())]
    if ids.shape[1] in windows:  # the last token fills it, and is then dropped
        return None
    if unfilled := [window for window in windows if sample <= window < ids.shape[1]]:
        return _with_grown_cache(model, prompt, max(unfilled) + 1)
    growth.advance(state, ids.shape[1] - sample)
    return output


def _name_of_cache(output: Any) -> str | None:
    return next((name for name in CACHE_NAMES if output.get(name) is not None), None)
