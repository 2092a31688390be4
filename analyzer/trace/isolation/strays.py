"""Watch the modules that a callable runs without going through its copy.

A method's global or a registry leads to the user's own module. If the sandbox has a copy of that, the copy runs in its
place. Otherwise it is a stray, and the analysis starts again with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from analyzer.trace.callables.subject import Subject
from analyzer.trace.isolation.callables import CallableCopier, globals_restored
from analyzer.trace.isolation.patches import Patch, PatchSet
from analyzer.trace.isolation.snapshot import Snapshot
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals.modes import unrecorded
from analyzer.trace.torch_internals.objects import CALL_HOOK_TABLES, CALL_WITH_HOOKS, MEMBER_TABLES

_Entries = dict[tuple[str | None, Any], Any]  # a module's attributes, and what its tables hold, by (table, key)


class Strays:
    def __init__(self, subject: Subject, copier: CallableCopier, back_up: Callable[[Tensor], None]) -> None:
        modules, tensors, _ = copier.originals()
        self._subject, self._back_up = subject, back_up
        self._copies = {id(module): copier.copy_of(module) for module in (*modules, *subject.root.modules())}
        self._ours = {*map(id, copier.modules), *map(id, tensors), *map(id, copier.tensors)}
        self._entries = {id(module): _entries_of(module) for module in modules}
        self._built: set[int] = set()  # the modules that the pass made
        self._built_parameters: dict[int, Tensor] = {}
        unused = [optimizer for optimizer in subject.reach.optimizers if not optimizer.state]
        self._unused_optimizers = [*unused, *map(copier.copy_of, unused)]
        self._cleanup = ExitStack()

    @contextmanager
    def watched(self, used_tensors: Callable[[], list[Tensor]]) -> Iterator[None]:
        """``used_tensors`` gives those of the user's that the pass has used so far."""
        try:
            with globals_restored(self._subject.reach), self._cleanup, _PATCHES.applied(self):
                yield
        finally:
            self._subject.built_parameters = sum(spec_of(item).numel for item in self._built_parameters.values())
            self._subject.made_optimizer_state = any(optimizer.state for optimizer in self._unused_optimizers)
            for tensor in used_tensors():  # as by a stray's forward, when that is called directly
                is_known = id(tensor) in self._ours or id(tensor) in self._built_parameters
                if not is_known and isinstance(tensor, nn.Parameter):
                    self._subject.strays[id(tensor)] = tensor

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        key = id(module)
        if key in self._built:
            # It may wrap the user's modules, as torch.export does with them while their parameters are its fakes.
            own = (part.parameters(recurse=False) for part in module.modules() if id(part) in self._built)
            self._built_parameters |= {id(item): item for items in own for item in items if id(item) not in self._ours}
        elif key in self._copies:
            self._carry_over_changes(module)
            return self._copies[key](*args, **kwargs)
        elif key not in self._ours and key not in self._subject.strays:
            self._subject.strays.update({id(part): part for part in module.modules()})
            with unrecorded():
                snapshot = Snapshot([], [], [module], backs_up_others=True)
            self._cleanup.callback(snapshot.restore, [module])
            for tensor in snapshot.bystanders:
                self._back_up(tensor)
        return call(module, *args, **kwargs)

    def _build(self, build: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        self._built.add(id(module))
        build(module, *args, **kwargs)

    def _carry_over_changes(self, model: nn.Module) -> None:
        """What the callable did to the original since the pass began, such as ``eval()``, has to hold for the copy."""
        for module in model.modules():
            before = self._entries.get(id(module))
            if before is None:
                continue
            now, state = _entries_of(module), vars(self._copies[id(module)])
            for table, key in before.keys() - now.keys():
                (state if table is None else state[table]).pop(key, None)
            for (table, key), value in now.items():
                if (table, key) not in before or before[table, key] is not value:
                    (state if table is None else state[table])[key] = self._copies.get(id(value), value)
            self._entries[id(module)] = now


def _entries_of(module: nn.Module) -> _Entries:
    state = vars(module)
    tables = [name for name in (*MEMBER_TABLES, *CALL_HOOK_TABLES) if isinstance(state[name], dict) and state[name]]
    entries: _Entries = {(None, key): value for key, value in state.items()}
    entries.update({(table, key): value for table in tables for key, value in state[table].items()})
    return entries


def _list_patches() -> list[Patch]:
    """A module with a scope goes straight to its forward, so the first of these costs most calls nothing."""
    return [
        (nn.Module, CALL_WITH_HOOKS, Strays._call),
        (nn.Module, "__init__", Strays._build),
        (nn.Module, "__setstate__", Strays._build),  # in a deep copy
    ]


_PATCHES = PatchSet(_list_patches)
