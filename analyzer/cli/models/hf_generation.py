"""The arguments of ``generate``, for ``--generate``."""

from __future__ import annotations

from typing import Any

from analyzer.cli.models.source import Source
from analyzer.cli.options import Request


def for_generate(source: Source, model: Any, request: Request, kwargs: dict[str, Any]) -> dict[str, Any]:
    """``kwargs`` are those for one forward pass over the prompt."""
    if not model.can_generate():
        source.refuse(request, "generate", why=f"a {type(model).__name__} does not generate")
    source.refuse(request, "train", "past", why="--generate is a prompt and its answer")
    prompt = {name: value for name, value in kwargs.items() if name != "decoder_input_ids"}
    return {**prompt, "max_new_tokens": request.generate}
