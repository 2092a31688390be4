"""The Hugging Face hub: where a config is on it, and keeping transformers from asking it for anything else."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from analyzer.errors import AnalysisError

HUB_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<path>[^?#]*)", re.I)
_PAGE_PATH = re.compile(
    r"(?P<id>[\w.-]+(?:/[\w.-]+)??)"
    r"(?:/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<inside>.+))?)?"
)
# Where one of these is true, some models fetch or compile a kernel as they are built.
_KERNEL_PROBES = ("is_kernels_available", "is_ninja_available")


class Address(NamedTuple):
    id: str
    revision: str | None = None
    subfolder: str = ""


def parse_address(text: str, revision: str | None) -> Address:
    """From ``ID``, ``ID@REV`` or the address of a page, and from ``--revision``.

    >>> parse_address("https://huggingface.co/google-t5/t5-small/tree/main", None)
    Address(id='google-t5/t5-small', revision='main', subfolder='')
    """
    if page := HUB_PAGE.match(text):
        found = _PAGE_PATH.fullmatch(page["path"].strip("/"))
        if found is None:
            raise AnalysisError(f"{text} is not the address of a model's page; write hf:ID")
        inside = found["inside"] or ""
        folder = inside if found["view"] == "tree" else inside.rpartition("/")[0]
        address = Address(found["id"], unquote(found["revision"] or "") or None, unquote(folder))
    else:
        name, at, named = text.partition("@")
        if at and not named:
            raise AnalysisError(f"{text} lacks a branch, tag or commit after the @")
        address = Address(name, named or None)
    if revision and address.revision not in (None, revision):
        raise AnalysisError(f"{text} names the revision {address.revision}, but --revision is {revision}; keep one")
    return address._replace(revision=revision or address.revision)


@contextlib.contextmanager
def without_hub() -> Iterator[None]:
    """transformers finds no kernels to load, not even in its cache, and any request that it makes fails unsent."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    # Before its version 1, the client looks at the switch only as it opens a session.
    reset_sessions = getattr(importlib.import_module("huggingface_hub.utils"), "reset_sessions", lambda: None)
    utils = importlib.import_module("transformers.utils") if importlib.util.find_spec("transformers") else None
    probes = {name: getattr(utils, name) for name in _KERNEL_PROBES if hasattr(utils, name)}
    absent = dict.fromkeys(probes, lambda *args, **kwargs: False)
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        reset_sessions()
        _swap(probes, absent)
        yield
    finally:
        _swap(absent, probes)
        constants.HF_HUB_OFFLINE = before
        reset_sessions()


def _swap(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Each module of transformers imports these functions by name, so each has its own reference."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("transformers."):
            names = getattr(module, "__dict__", {})
            names.update({name: new[name] for name in old if names.get(name) is old[name]})
