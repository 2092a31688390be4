"""List a model's modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from analyzer.graph import Module, Parameter
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals.objects import children_of, is_exported, parameters_of
from analyzer.trace.torch_internals.torchscript import is_scripted

_new = tuple.__new__  # several times faster than calling a named tuple


class Tree(NamedTuple):
    """Each module once, under its first name, in the order of ``named_modules``."""

    objects: list[nn.Module]
    names: list[str]
    parents: list[int]


def walk(model: nn.Module) -> Tree:
    tree = Tree([], [], [])
    seen = set()
    pending = [("", model, -1)]
    while pending:
        name, module, parent = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        index = len(tree.objects)
        tree.objects.append(module)
        tree.names.append(name)
        tree.parents.append(parent)
        if children_of(module):
            prefix = name + "." if name else ""
            children = [(prefix + key, child, index) for key, child in children_of(module).items() if child is not None]
            pending.extend(reversed(children))
    return tree


def describe_modules(tree: Tree, holders: Sequence[nn.Module]) -> list[Module]:
    """The records for ``tree``, with the parameters that ``holders`` (the modules, or their copies) have now."""
    seen: dict[int, Any] = {}  # holds the tensors, since a scripted module makes them anew at each look
    modules = []
    for module, holder, name, parent in zip(tree.objects, holders, tree.names, tree.parents):
        own = []
        for key, tensor in parameters_of(holder).items():
            if tensor is not None and id(tensor) not in seen:
                seen[id(tensor)] = tensor
                own.append(_new(Parameter, (key, spec_of(tensor), tensor.requires_grad)))
        modules.append(_new(Module, (name, parent, _kind(module), tuple(own))))
    return modules


def _kind(module: nn.Module) -> str:
    cls = type(module)
    return str(module.original_name) if type(cls) is not type and is_scripted(module) else cls.__name__


def mode_of(tree: Tree) -> str:
    """Train or eval mode, by the modules without children: a wrapper's own flag is often stale."""
    if is_exported(tree.objects[0]):
        return "exported"
    flags = {getattr(module, "training", None) for module in tree.objects if not children_of(module)}
    flags.discard(None)  # frozen TorchScript has none
    return "exported" if not flags else "mixed" if len(flags) > 1 else "train" if flags.pop() else "eval"


def list_modules(model: nn.Module) -> tuple[list[Module], dict[int, int], dict[str, int]]:
    """The modules, the index of each by ``id``, and the index of each by every name it can be reached under."""
    tree = walk(model)
    indices = {id(module): index for index, module in enumerate(tree.objects)}
    aliases = {}
    pending: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", model, ())]
    while pending:
        name, module, path = pending.pop()
        index = aliases[name] = indices[id(module)]
        if index not in path:  # a module that holds its own ancestor has endless names
            prefix, path = name + "." if name else "", (*path, index)
            children = [(prefix + key, child, path) for key, child in children_of(module).items() if child is not None]
            pending.extend(reversed(children))
    return describe_modules(tree, tree.objects), indices, aliases
