"""The value of ``--quantize``: the name of a scheme, and perhaps a group size."""

from __future__ import annotations

from analyzer.errors import AnalysisError

NONE = "none"
SCHEMES = ("int8", "int4", "awq", "gptq", "nf4", "nf4-double", "llm-int8", "fp8", "mxfp4", "nvfp4", NONE)
_FIXED_GROUP = ("llm-int8", "mxfp4", "nvfp4", NONE)
_MOST_DIGITS = 6


def parse_scheme(text: str) -> str:
    """In the one spelling that ``split_scheme`` takes.

    >>> parse_scheme(" INT4 : 32"), parse_scheme("llm_int8")
    ('int4:32', 'llm-int8')
    """
    name, colon, group = (part.strip() for part in text.lower().replace("_", "-").partition(":"))
    if name not in SCHEMES:
        raise AnalysisError(f"{text!r} is no scheme; choose from {', '.join(SCHEMES)}, and add a group as in int4:32")
    if not colon:
        return name
    if name in _FIXED_GROUP:
        raise AnalysisError(f"{name} takes no group size; write it alone")
    if not (group.isascii() and group.isdigit() and len(group) <= _MOST_DIGITS and int(group)):
        raise AnalysisError(f"the group size in {text!r} must be a whole number from 1 to {'9' * _MOST_DIGITS}")
    return f"{name}:{int(group)}"


def split_scheme(scheme: str) -> tuple[str, int | None]:
    name, _, group = scheme.partition(":")
    return name, int(group) if group else None
