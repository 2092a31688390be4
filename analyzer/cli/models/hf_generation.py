"""The arguments of ``generate``, for ``--generate``."""

from __future__ import annotations

from typing import Any

from analyzer.cli.limits import check_tokens
from analyzer.cli.models.source import Source
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError


def for_generate(source: Source, model: Any, request: Request, kwargs: dict[str, Any]) -> dict[str, Any]:
    """``kwargs`` are those for one forward pass over the prompt."""
    new_tokens = request.generate or 0
    if not model.can_generate():
        source.refuse(request, "generate", why=f"a {type(model).__name__} does not generate")
    source.refuse(request, "train", "past", why="--generate is a prompt and its answer")
    if request.tracer in ("fx", "jit"):
        source.refuse(request, "tracer", why=f"{request.tracer} cannot follow the loop of --generate")
    if "input_ids" not in kwargs:
        source.refuse(request, "seq", why="with --generate, its prompt is not a text")
    arguments = {**kwargs, "max_new_tokens": new_tokens}
    if all(spec.name != "decoder_input_ids" for spec in request.input):
        arguments.pop("decoder_input_ids", None)  # generate starts the decoder itself
    ids = arguments.get("decoder_input_ids" if model.config.is_encoder_decoder else "input_ids")
    batch, prompt = (1, 1) if ids is None or ids.dim() != 2 else ids.shape
    check_tokens(batch, prompt + new_tokens)
    _check_positions(source, model.config, prompt + new_tokens)
    if not any(weight.is_meta for weight in model.parameters()):  # random weights may end the text at any step
        arguments["min_new_tokens"] = new_tokens
    return arguments


def _check_positions(source: Source, config: Any, length: int) -> None:
    """Without weights nothing is looked up, so a text that is too long for the model would go unnoticed."""
    if length > (most := getattr(config, "max_target_positions", None) or length):  # Whisper's generate refuses it
        raise AnalysisError(f"{source.name} writes at most {most} tokens, with its prompt; lower --generate")
    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < length - 1:
        source.note(f"is made for {positions:,} positions, which the prompt and the answer go beyond")
