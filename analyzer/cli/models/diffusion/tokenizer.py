"""A tokenizer without a vocabulary. A pipeline pads its prompts, so their words do not change its cost."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import Any

import torch

from analyzer.cli.models.source import DEFAULT_SEQ


class PaddingTokenizer:
    """Every text is as long as the call allows. It has those members of transformers' that pipelines use."""

    pad_token = eos_token = bos_token = ""
    pad_token_id = eos_token_id = bos_token_id = 0
    padding_side = "right"

    def __init__(self, model_max_length: int, note: Callable[[str], None]) -> None:
        self.model_max_length = model_max_length
        self._note = lambda fact: note(fact)  # unlike a method, this does not lead an analysis to copy its owner
        self.added_tokens_encoder: dict[str, int] = {}
        # Pipelines tokenize a second time without a limit, to see whether the first cut the prompt.
        self._last_length = min(model_max_length, DEFAULT_SEQ)

    def __call__(self, text: Any = "", **options: Any) -> Any:
        is_padded = options.get("padding") == "max_length"
        self._last_length = options.get("max_length") or (self.model_max_length if is_padded else self._last_length)
        ones: Any = torch.ones(1 if isinstance(text, str) else len(text), self._last_length, dtype=torch.int64)
        made = {"input_ids": ones, "attention_mask": ones.clone()}
        if options.get("return_tensors") is None:
            made = {name: (rows[0] if isinstance(text, str) else rows).tolist() for name, rows in made.items()}
        return importlib.import_module("transformers").BatchEncoding(made)

    def apply_chat_template(self, conversation: Any, *, tokenize: bool = True, **options: Any) -> Any:
        texts = [""] * len(conversation) if isinstance(conversation[0], list) else ""
        if not tokenize:
            return texts
        made = self(texts, **options)
        return made if options.get("return_dict", True) else made.input_ids

    def encode(self, text: str, **options: Any) -> list[int]:
        """Pipelines measure their own preamble so, and lengthen the text by that."""
        self._note("puts a text of its own before the prompt, of which each word and mark is taken as one token")
        return [self.bos_token_id, *(1 for _ in re.finditer(r"\w+|\S", text))]

    def tokenize(self, text: str) -> list[str]:
        return []

    def batch_decode(self, ids: Any, **options: Any) -> list[str]:
        return [""] * len(ids)
