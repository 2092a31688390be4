"""List a model's modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from analyzer.graph import Module, Parameter
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals.objects import children_of, is_exported, parameters_of
from analyzer.trace.torch_internals.torchscript import is_scripted, original_class_path
from analyzer.trace.weights.bitsandbytes import unpacked_spec
from analyzer.trace.weights.offloaded import Place, offloaded_tensors
from analyzer.trace.weights.packed import hidden_weights

_new = tuple.__new__  # several times faster than calling a named tuple


class Tree(NamedTuple):
    """Each module once, under its first name, in the order of ``named_modules``."""

    objects: list[nn.Module]
    names: list[str]
    parents: list[int]
    other_parents: dict[int, list[int]]  # of the modules that several hold
    offloaded: dict[int, Place]  # by the id of the meta tensor that stands for an offloaded weight


def walk(model: nn.Module) -> Tree:
    tree = Tree([], [], [], {}, {})
    seen: dict[int, int] = {}
    pending = [("", model, -1)]
    while pending:
        name, module, parent = pending.pop()
        if id(module) in seen:
            tree.other_parents.setdefault(seen[id(module)], []).append(parent)
            continue
        index = seen[id(module)] = len(tree.objects)
        tree.objects.append(module)
        tree.names.append(name)
        tree.parents.append(parent)
        if children_of(module):
            prefix = name + "." if name else ""
            children = [(prefix + key, child, index) for key, child in children_of(module).items() if child is not None]
            pending.extend(reversed(children))
    tree.offloaded.update(offloaded_tensors(tree.objects))
    return tree


def _holders_by_parameter(tree: Tree, holders: Sequence[nn.Module]) -> Iterable[list[tuple[int, str, Tensor]]]:
    """For each parameter, the modules that hold it, each with its name for it. A tied one has several."""
    found: dict[Hashable, list[tuple[int, str, Tensor]]] = {}
    for index, holder in enumerate(holders):
        for name, tensor in parameters_of(holder).items():
            if tensor is not None:
                place = tree.offloaded and tree.offloaded.get(id(parameters_of(tree.objects[index]).get(name)))
                found.setdefault(place or id(tensor), []).append((index, name, tensor))
    return found.values()


def distinct_parameters(tree: Tree, holders: Sequence[nn.Module]) -> list[tuple[int, str, Tensor]]:
    """Each parameter that ``holders`` (the modules, or their copies) have now, with its first module and name."""
    return [held[0] for held in _holders_by_parameter(tree, holders)]


def describe_modules(tree: Tree, holders: Sequence[nn.Module]) -> list[Module]:
    """The records for ``tree``, with the parameters that ``holders`` have now."""
    own: dict[int, list[Parameter]] = defaultdict(list)
    tied: dict[int, tuple[tuple[str, int], ...]] = {}
    for held in _holders_by_parameter(tree, holders):
        index, name, tensor = held[0]
        spec = unpacked_spec(tensor) if tensor.__dict__ else spec_of(tensor)
        own[index].append(_new(Parameter, (name, spec, tensor.requires_grad)))
        if len(held) > 1:
            for later in {holder for holder, _, _ in held} - {index}:
                tied[later] = (*tied.get(later, ()), (tree.names[index], spec.numel))
    for index, name, tensor in hidden_weights(tree.objects):
        own[index].append(Parameter(name, spec_of(tensor), False))
    modules = []
    for index, (module, name, parent) in enumerate(zip(tree.objects, tree.names, tree.parents)):
        parameters, other_parents = tuple(own.get(index, ())), tuple(tree.other_parents.get(index, ()))
        modules.append(_new(Module, (name, parent, _kind(module), parameters, other_parents, tied.get(index, ()))))
    return modules


def _kind(module: nn.Module) -> str:
    cls = type(module)
    return str(module.original_name) if type(cls) is not type and is_scripted(module) else cls.__name__


def mode_of(tree: Tree) -> str:
    """Train or eval mode, by the modules without children: a wrapper's own flag is often stale."""
    if is_exported(tree.objects[0]):
        return "exported"
    leaves = [module for module in tree.objects if not children_of(module) and not _is_quantized_layer(module)]
    flags = {getattr(module, "training", None) for module in leaves} if leaves else {False}
    flags.discard(None)  # frozen TorchScript has none
    return "exported" if not flags else "mixed" if len(flags) > 1 else "train" if flags.pop() else "eval"


def _is_quantized_layer(module: nn.Module) -> bool:
    """torch.ao leaves the layers that it swaps in in train mode, although they can only infer."""
    cls = type(module)
    path = original_class_path(module) if type(cls) is not type and is_scripted(module) else cls.__module__
    return path.startswith("torch.ao.nn.") and ".quantized" in path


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
