"""Mark a built model's weights as quantized, and say what was done."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from analyzer.cli.models.quantization.formats import Format
from analyzer.cli.models.quantization.layers import Weight, weights_of
from analyzer.cli.models.quantization.methods import Method, UnknownMethod, method_of_config, method_of_scheme
from analyzer.cli.models.source import Built, Source
from analyzer.cli.options import Request
from analyzer.cli.schemes import NONE
from analyzer.render.units import format_bytes
from analyzer.trace.weights.quantized import mark_packed
from handles.packing import Packing


def quantize(source: Source, built: Built, request: Request, *, is_run: bool) -> None:
    """``--quantize`` takes the place of the configs' own. A model that ``is_run`` is to be timed on this machine."""
    obstacle = _obstacle(request, is_run)
    if request.quantize is None:
        for name, config in built.quantization.items():
            model = built.model.get_submodule(name)
            _as_configured(source, model, config, request, obstacle, f"{name} " if name else "")
    elif request.quantize != NONE:
        if obstacle:
            source.refuse(request, "quantize", why=obstacle)
        weights = weights_of(built.model)
        if not _mark(source, method_of_scheme(request.quantize, weights), weights, request):
            source.refuse(request, "quantize", why="it has no plain Linear layer that this scheme takes")


def _obstacle(request: Request, is_run: bool) -> str | None:
    if is_run:
        return "a profile runs the plain layers"
    if request.train and not request.lora:
        return "quantized weights cannot be trained (--lora trains adapters on them)"
    if request.tracer in ("fx", "jit"):
        return f"the {request.tracer} tracer sees only plain weights"
    return None


def _as_configured(
    source: Source, model: nn.Module, config: Any, request: Request, obstacle: str | None, part: str
) -> None:
    subject = f"has its {part}built" if part else "is built"
    try:
        method = method_of_config(config)
    except UnknownMethod as unknown:
        source.note(
            f"{subject} unquantized, since the layout of {unknown} weights is not known here: the counts are the same, "
            "but its memory and time may be larger; --quantize can name a similar scheme"
        )
        return
    if method is None:
        return
    if obstacle:
        source.note(f"{subject} unquantized in spite of its config's {method.name}, since {obstacle}")
    elif not _mark(source, method, weights_of(model), request, part):
        source.note(f"{subject} unquantized, since its config's {method.name} takes none of its layers")


def _mark(source: Source, method: Method, weights: list[Weight], request: Request, part: str = "") -> bool:
    """Whether the method takes any of the weights."""
    taken = [(weight, stored) for weight in weights if (stored := method.format_of(weight))]
    for weight, stored in taken:
        packing = Packing(_nbytes(weight, stored), weight.tensor.numel(), stored.compute, stored.fused_rows)
        mark_packed(weight.tensor, packing)
    for fact in _facts(method, weights, taken, part) if taken else ():
        source.note(fact)
    dtype = str(taken[0][0].tensor.dtype).removeprefix("torch.") if taken else None
    if request.lora and dtype in ("float16", "bfloat16") and method.name != "GPTQ":  # which peft does not cast
        source.note(
            "needs more memory if your script calls peft's prepare_model_for_kbit_training, which casts the other "
            f"weights to float32; to match that, give --dtype float32 --autocast {dtype}"
        )
    return bool(taken)


def _nbytes(weight: Weight, stored: Format) -> int:
    return weight.matrices * stored.nbytes(weight.outputs, weight.inputs)


def _facts(method: Method, weights: list[Weight], taken: list[tuple[Weight, Format]], part: str) -> Iterator[str]:
    formats = " or ".join(dict.fromkeys(str(stored) for _, stored in taken))
    before, after = sum(weight.tensor.nbytes for weight, _ in taken), sum(_nbytes(*pair) for pair in taken)
    dtype = str(taken[0][0].tensor.dtype).removeprefix("torch.")
    yield (
        f"has {len(taken)} of its {part}weights quantized ({method.name}, {formats}): they take {format_bytes(after)} "
        f"in place of {format_bytes(before)}, and the others stay in {dtype}"
    )
    experts = [weight for weight in weights if weight.is_stacked]
    if experts and not any(weight.is_stacked for weight, _ in taken):
        size = format_bytes(sum(weight.tensor.nbytes for weight in experts))
        yield f"keeps {size} of stacked experts unquantized under {method.name}; --quantize int4 takes them too"
    if method.left_out:
        yield f"has its {method.left_out} counted unquantized, in spite of its config"
