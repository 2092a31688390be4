"""Choose modules by class or by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from analyzer.errors import AnalysisError, unknown_name
from analyzer.measure.result import Profile
from analyzer.trace import list_modules

_PREFIX = re.compile(r"^(torch\.)?nn\.")


def filter_modules(in_dict: Profile, target_modules: Any) -> Profile:
    """The part of a profile that is in modules of these classes, their subclasses and all inside them included.

    >>> import torch
    >>> from analyzer import profile
    >>> model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.LayerNorm(5))
    >>> result = filter_modules(profile(model, torch.ones(3, 7)), target_modules=["Linear"])
    >>> result["layer_name_list"], result.macs, result.params
    (['0'], 105, 40)

    The result's ``ms``, ``macs``, ``flops`` and ``params`` are of that part. Its ``report`` stays the whole model's.

    Args:
        in_dict: what ``profile`` or ``filter_modules`` returned. It is left as it was.
        target_modules: classes and class names, or one of them.
    """
    if not isinstance(in_dict, Profile):
        raise AnalysisError(f"filter_modules takes the result of profile(), not a {type(in_dict).__name__}")
    counts, timings, modules = in_dict.report, in_dict.timings, in_dict._modules
    names, classes = split_targets(target_modules, (time.classes for time in timings.modules))
    inside: list[bool] = []
    for index, (row, time) in enumerate(zip(counts.modules, timings.modules)):
        matches = any(_is_of(cls, modules[index] if modules else None, time.classes) for cls in classes)
        inside.append(matches or not names.isdisjoint(time.classes) or (index > 0 and inside[row.parent]))
    before = range(len(inside)) if timings.kept is None else timings.kept
    return Profile(counts, replace(timings, kept=tuple(index for index in before if inside[index])), modules)


def class_names(module: nn.Module, kind: str) -> tuple[str, ...]:
    """``kind`` comes first: for a TorchScript module it is the class that it was made from."""
    return tuple(dict.fromkeys([kind, *(cls.__name__ for cls in type(module).__mro__ if issubclass(cls, nn.Module))]))


def _is_of(cls: type, module: nn.Module | None, names: Sequence[str]) -> bool:
    """A module with these ``class_names`` is known by them alone if it was saved, or turned into TorchScript."""
    if module is not None and type(module).__name__ == names[0]:
        return isinstance(module, cls)
    return cls.__name__ in names


def split_targets(targets: Any, present: Iterable[Iterable[str]]) -> tuple[set[str], tuple[type, ...]]:
    """The class names and the classes among ``targets``. ``present`` has the ``class_names`` of each module."""
    known = dict.fromkeys(name for names in present for name in names)
    names, classes = set(), []
    for target in _as_choices(targets, "target_modules"):
        if not isinstance(target, str):
            classes.append(target)
        elif (name := _bare_class_name(target)) in known or _is_torch_class(name):
            names.add(name)
        else:
            raise unknown_name("module class", target, known)
    return names, tuple(classes)


def choose_layers(model: nn.Module, objects: list[nn.Module], layers: Any) -> set[int]:
    """The indices in ``objects`` of the modules that are of a class in ``layers``, or have a name that it matches."""
    choices = _as_choices(layers, "layers=", re.Pattern)
    modules, _, aliases = list_modules(model)
    classes = [class_names(module, record.kind) for module, record in zip(objects, modules)]
    chosen: set[int] = set()
    for choice in choices:
        if isinstance(choice, type):
            chosen.update(index for index, names in enumerate(classes) if _is_of(choice, objects[index], names))
            continue
        if isinstance(choice, re.Pattern):
            found = {index for name, index in aliases.items() if choice.search(name)}
        elif choice in aliases:  # a name may itself hold "*" or "["
            found = {aliases[choice]}
        else:
            found = {index for name, index in aliases.items() if fnmatchcase(name, choice)}
            found.update(index for index, names in enumerate(classes) if _bare_class_name(choice) in names)
        if not found and not (isinstance(choice, str) and _is_torch_class(_bare_class_name(choice))):
            known = dict.fromkeys([*aliases, *(record.kind for record in modules)])
            raise unknown_name("module or class", getattr(choice, "pattern", choice), known)
        chosen |= found
    if not chosen:
        wanted = ", ".join(getattr(choice, "__name__", str(choice)) for choice in choices)
        kinds = ", ".join(sorted({record.kind for record in modules}))
        raise AnalysisError(f"layers=({wanted}) chooses nothing; the model's classes are {kinds}")
    return chosen


def _as_choices(value: Any, option: str, *more_kinds: type) -> list[Any]:
    """Names and module classes, from one of them or from any collection of them."""
    many = isinstance(value, Iterable) and not isinstance(value, (str, nn.Module))
    choices = list(value) if many else [value]
    for choice in choices:
        if not isinstance(choice, (str, *more_kinds)) and not _is_module_class(choice):
            what = f"the class {choice.__name__}" if isinstance(choice, type) else f"a {type(choice).__name__} object"
            raise AnalysisError(f"{option} takes names and subclasses of nn.Module, not {what}")
    return choices


def _bare_class_name(name: str) -> str:
    return _PREFIX.sub("", name.strip())


def _is_torch_class(name: str) -> bool:
    """Such a name is no misspelling, even if the model has nothing of that class."""
    return _is_module_class(getattr(nn, name, None))


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)
