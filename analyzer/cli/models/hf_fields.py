"""The fields of a transformers config, as its JSON has them: change them for ``--arg``, and find a mistyped one."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from analyzer.cli.settings import Setting
from analyzer.errors import AnalysisError, unknown_name

# Every config takes these, though it does not list them. The outermost config sets them for those inside it.
_UNLISTED = ("num_labels", "attn_implementation", "experts_implementation", "torch_dtype", "quantization_config")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_QUOTED = re.compile(r"true|false|-?[\d.]+(e-?\d+)?", re.I)


def override(fields: dict[str, Any], config: Any, setting: Setting) -> None:
    """Set a field, such as ``text_config.hidden_size``. ``config`` is what the fields gave before any was set."""
    *path, name = setting.name.split(".")
    known = dict.fromkeys([*_names(fields), *_names(config.to_dict())])
    for step in path:
        config = _get(config, step)
        if not (isinstance(config, dict) or is_config(config)):
            raise _unknown(setting.name, known)
        if not isinstance(fields.get(step), dict):  # an older layout, or a default
            fields[step] = json.loads(json.dumps(config) if isinstance(config, dict) else config.to_json_string(False))
        fields = fields[step]
    aliases = getattr(config, "attribute_map", {})
    if setting.name not in known and setting.name not in _UNLISTED and name not in aliases:
        raise _unknown(setting.name, known)
    name = aliases.get(name, name)
    if name == aliases.get("num_hidden_layers", "num_hidden_layers"):
        _fit_lists(fields, _get(config, name), setting.value)
    # Other fields that say the same would win over this one.
    rivals = {"num_labels": ("id2label", "label2id"), "torch_dtype": ("dtype",), "dtype": ("torch_dtype",)}
    for rival in (*rivals.get(name, ()), *(alias for alias in aliases if aliases[alias] == name)):
        fields.pop(rival, None)
    fields[name] = json.loads(json.dumps(setting.value, default=list))


def check_applied(before: Any, after: Any, setting: Setting) -> None:
    """A config works some fields out for itself, and keeps others only as a copy of its language model's."""
    *path, name = setting.name.split(".")
    for step in path:
        before, after = _get(before, step), _get(after, step)
    if not isinstance(setting.value, (int, float)):
        return
    found = _get(after, name)
    if isinstance(found, (int, float)) and found != setting.value:
        raise AnalysisError(f"--arg {setting.name} has no effect: the config works it out from others, as {found}")
    old, new = (_get(_get(config, "text_config"), name) for config in (before, after))
    if old is not None and new == old != setting.value and _get(before, name) in (None, old):
        wanted = ".".join([*path, "text_config", name])
        raise AnalysisError(f"--arg {setting.name} does not reach the language model; write --arg {wanted}=...")


def is_config(value: Any) -> bool:
    return hasattr(value, "model_type") and hasattr(value, "to_dict")


def _get(owner: Any, name: str) -> Any:
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def _names(fields: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in fields.items():
        if str(key).isidentifier():
            yield key
            if isinstance(value, dict) and key != "label2id":
                yield from (f"{key}.{name}" for name in _names(value))


def _unknown(name: str, known: Mapping[str, Any]) -> AnalysisError:
    deeper = [other for other in known if other.endswith(f".{name}")]
    return unknown_name("config field", name, deeper or known)


def _fit_lists(fields: dict[str, Any], old: Any, new: Any) -> None:
    """A list with an entry for each layer is cut to a new number of layers, or goes on as it repeats."""
    for key, value in fields.items():
        if "layer" in key and isinstance(value, list) and len(value) == old and type(new) is int:
            period = next((n for n in range(1, old // 2 + 1) if value[n:] == value[:-n]), None)
            fields[key] = [value[index % period] for index in range(new)] if period else value[:new]


class Mistyped(NamedTuple):
    """A field whose value is of another type than its default."""

    within: str
    key: str
    value: Any
    default: Any

    @property
    def certain(self) -> bool:
        """Many fields take several types, but none takes a number or a truth value in quotes."""
        return isinstance(self.value, str) and bool(_QUOTED.fullmatch(self.value))

    def __str__(self) -> str:
        wanted = _KINDS.get(type(self.default), "a number")
        return f"the config's field {self.within}{self.key} should be {wanted}, but is {json.dumps(self.value)}"


def mistyped(fields: dict[str, Any], classes: Any, cls: Any = None, within: str = "") -> Iterator[Mistyped]:
    """``classes`` maps a model_type to its class of config. Before its version 5, transformers checks no types."""
    kind = fields.get("model_type")
    cls = classes[kind] if isinstance(kind, str) and kind in classes else cls
    parameters = inspect.signature(cls.__init__).parameters if cls else {}
    inner = getattr(cls, "sub_configs", None)  # on some classes a property, which only an instance can answer
    for key, value in fields.items():
        default = parameters[key].default if key in parameters else inspect.Parameter.empty
        if isinstance(value, dict) and type(default) not in _KINDS:
            yield from mistyped(value, classes, inner.get(key) if isinstance(inner, dict) else None, f"{within}{key}.")
        elif not _is_like(key, value, default):
            yield Mistyped(within, key, value, default)


def _is_like(key: str, value: Any, default: Any) -> bool:
    is_size = bool(re.search("^num_|_size$|_dim$", key))
    if default is None:
        return not (is_size and isinstance(value, str) and value.isdigit())
    if type(default) not in _KINDS or default == "auto" or key.endswith("token_id"):
        return True
    if value is None:
        return not is_size
    return type(value) is type(default) or (type(default), type(value)) == (float, int)
