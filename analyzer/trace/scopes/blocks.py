"""Choose the modules that activation checkpointing applies to, and apply it to a sandbox's copies."""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from analyzer.errors import AnalysisError, unknown_name
from analyzer.trace.scopes.tree import Tree
from analyzer.trace.tensors import swap, tensors_in
from analyzer.trace.torch_internals.torchscript import is_scripted

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_blocks(tree: Tree) -> list[int]:
    """The layers of a transformer, the residual blocks of a ResNet, and so on. Empty if there are none."""
    layer = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    if own := [index for index, module in enumerate(tree.objects) if isinstance(module, layer)]:
        return _outermost(tree, own)
    children: dict[int, list[int]] = defaultdict(list)
    for index, parent in enumerate(tree.parents):
        children[parent].append(index)

    def repeated_in(holder: int, plain: bool) -> set[type]:
        """The classes that a list holds more than once. A ``plain`` Sequential is a block only as a last resort."""
        members = (tree.objects[child] for child in children[holder] if children[child])
        counts = Counter(type(module) for module in members if plain or not _is_plain_list(module))
        return {cls for cls, count in counts.items() if count > 1 and hasattr(cls, "forward") and cls not in _LISTS[:2]}

    def is_stage(index: int) -> bool:
        """A stage is little but a row of smaller blocks. Experts stand side by side, and are no such row."""
        holders = (index, *(child for child in children[index] if "expert" not in tree.names[child].rpartition(".")[2]))
        return any(isinstance(tree.objects[holder], _LISTS) and repeated_in(holder, False) for holder in holders)

    for plain in (False, True):
        # Blocks may also be attributes of one module, with no list.
        for holders in ([i for i, m in enumerate(tree.objects) if isinstance(m, _LISTS)], range(len(tree.objects))):
            classes = {cls for holder in holders for cls in repeated_in(holder, plain)}
            found = [i for i, module in enumerate(tree.objects) if i and type(module) in classes and not is_stage(i)]
            if found:
                return _outermost(tree, found)
    return []


def _is_plain_list(module: nn.Module) -> bool:
    return isinstance(module, _LISTS) and type(module).forward in (nn.Module.forward, nn.Sequential.forward)


def chosen_blocks(tree: Tree, wanted: Iterable[type | str]) -> list[int]:
    """The modules of these classes, or with these names or names of classes."""
    found: list[int] = []
    for item in wanted:
        if isinstance(item, type):
            matches = [index for index, module in enumerate(tree.objects) if isinstance(module, item)]
        else:
            kinds = ({cls.__name__ for cls in type(module).__mro__} for module in tree.objects)
            matches = [index for index, names in enumerate(kinds) if item in names or item == tree.names[index]]
        if not matches:
            names = dict.fromkeys([*(type(module).__name__ for module in tree.objects), *tree.names[1:]])
            raise unknown_name("module or class to checkpoint", getattr(item, "__name__", item), names)
        found += matches
    # A list is never called, so naming it means its members.
    lists = {index for index in found if isinstance(tree.objects[index], _LISTS[:2])}
    found += [index for index, parent in enumerate(tree.parents) if parent in lists]
    return _outermost(tree, sorted(set(found) - lists))


def _outermost(tree: Tree, indices: Sequence[int]) -> list[int]:
    chosen, inside = set(indices), set[int]()
    for index, parent in enumerate(tree.parents):
        if parent in chosen or parent in inside:
            inside.add(index)
    return [index for index in indices if index not in inside]


def apply_checkpoints(copies: Sequence[nn.Module], indices: Sequence[int], kwargs: dict[str, Any]) -> None:
    """``kwargs`` are those of the model's call."""
    from torch.utils.checkpoint import checkpoint

    def run(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Lists are copied, since the caller may add to them before the second run, as a DenseNet does.
        args, kwargs = swap((args, kwargs), Tensor, lambda tensor: tensor)
        # The keywords are bound first, since checkpoint has some of its own.
        bound = functools.partial(forward, **kwargs)
        if not args:  # checkpoint restores autocast only on the device of its positional arguments
            return checkpoint(lambda *_: bound(), *tensors_in(kwargs), use_reentrant=False)
        return checkpoint(bound, *args, use_reentrant=False)

    for module in (copies[index] for index in indices):
        if is_scripted(module):
            raise AnalysisError("a TorchScript module cannot be checkpointed; pass the Python model")
        module.__dict__["forward"] = functools.update_wrapper(functools.partial(run, module.forward), module.forward)
    # A block that runs twice would add to a key-value cache twice. transformers turns the cache off likewise.
    for module in copies:
        if getattr(module.__dict__.get("config"), "use_cache", False):
            module.__dict__["config"].use_cache = False
    if kwargs.get("use_cache"):
        kwargs["use_cache"] = False
