"""Read the fields of a ``quantization_config``, with an error that names the one at fault."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NoReturn

from analyzer.errors import AnalysisError


class Fields:
    """A field that is null counts as missing."""

    def __init__(self, values: Any, path: str = "quantization_config") -> None:
        if not isinstance(values, dict):
            _refuse(path, "an object with fields", values)
        self.values, self._path = values, path

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def refuse(self, key: str, wanted: str) -> NoReturn:
        _refuse(f"{self._path}.{key}", wanted, self.values.get(key))

    def part(self, key: str) -> Fields:
        return Fields(self.get(key, {}), f"{self._path}.{key}")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        return bool(value) if value in (True, False) else self.refuse(key, "true or false")

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key, default)
        return value.strip().lower() if isinstance(value, str) else self.refuse(key, "a name")

    def one_of(self, key: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.strip().lower().removeprefix("torch.") if isinstance(value, str) else value
        if isinstance(value, bool) or value not in choices:
            self.refuse(key, f"one of {', '.join(map(str, choices))}")
        return choices[choices.index(value)]

    def group(self, key: str, default: int | None = None) -> int | None:
        """None for -1, which stands for all inputs."""
        value = self.get(key, default)
        if not _is_size(value) and value != -1:
            self.refuse(key, "a positive whole number, or -1")
        return None if value == -1 else value

    def block(self, key: str, default: Sequence[int] | None = None) -> tuple[int, int]:
        value = self.get(key, default)
        if not isinstance(value, (list, tuple)) or len(value) != 2 or not all(map(_is_size, value)):
            self.refuse(key, "two positive whole numbers")
        return value[0], value[1]

    def names(self, key: str) -> tuple[str, ...]:
        """GPTQ's lists have lists inside them."""
        value = self.get(key, [])
        names = [name for item in _listed(value) for name in _listed(item)]
        if not isinstance(value, list) or not all(isinstance(name, str) for name in names):
            self.refuse(key, "a list of names")
        return tuple(names)

    def pattern(self, key: str, text: str) -> re.Pattern:
        try:
            return re.compile(text)
        except re.error as error:
            raise AnalysisError(
                f"the config's field {self._path}.{key} has a damaged pattern, {text!r}: {error}"
            ) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _refuse(path: str, wanted: str, value: Any) -> NoReturn:
    found = "missing" if value is None else f"{value!r:.80}"
    raise AnalysisError(
        f"the config's field {path} should be {wanted}, but is {found}; correct it, or add --quantize none"
    )
