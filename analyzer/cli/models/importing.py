"""Import the user's own code, and say where it failed."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from analyzer.cli.terminal import tell
from analyzer.errors import AnalysisError

# What the registries of handles, torch.library, transformers, mmengine and their like say to a second entry.
_REGISTERED_TWICE = re.compile(r"already|multiple times|duplicate|only a single", re.IGNORECASE)
_imported: dict[str, ModuleType] = {}  # by file, the user's modules that may be run again


class ImportFailed(AnalysisError):
    """The user's code raised as it was imported."""


class _Rerun(SourceFileLoader):
    """Runs a file anew, unless it registers something that its earlier run has registered."""

    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except Exception as error:
            earlier = _imported.get(self.path)
            if earlier is None or not _REGISTERED_TWICE.search(str(error)):
                raise
            tell(f"note: {os.path.basename(self.path)} cannot be imported twice, so its first import is used again")
            sys.modules[module.__name__] = sys.modules[earlier.__name__] = earlier


class _RerunFinder:
    """Gives ``_Rerun`` the files that an earlier model imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not any(module.__name__ == name for module in _imported.values()):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin not in _imported:
            return None
        spec.loader = _Rerun(name, spec.origin)
        return spec


@contextmanager
def imports_undone() -> Iterator[None]:
    """Forget the user's modules that a block imports. Two projects may each have a ``models`` or a ``layers``."""
    known, search_path, folder = set(sys.modules), sys.path[:], os.getcwd()
    sys.meta_path.insert(0, _RerunFinder)
    try:
        yield
    finally:
        sys.meta_path.remove(_RerunFinder)
        sys.path[:] = [*search_path, *(entry for entry in sys.path if entry not in search_path and _is_library(entry))]
        new = sys.modules.keys() - known
        own = {name for name in new if "." not in name and _is_users(name, folder)}
        for name in new:
            if name.partition(".")[0] in own:
                module = sys.modules.pop(name)
                if (file := getattr(module, "__dict__", {}).get("__file__")) and file.endswith(".py"):
                    _imported[file] = module


def _is_users(name: str, folder: str) -> bool:
    """Whether a top-level module lies in the working directory, or where only the model's own search path leads."""
    module = sys.modules[name]
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or _is_library(spec.origin) or (spec.origin or "").endswith(tuple(EXTENSION_SUFFIXES)):
        return False
    del sys.modules[name]  # or find_spec would not search
    try:
        found = importlib.util.find_spec(name)
    finally:
        sys.modules[name] = module
    if found is None or found.origin != spec.origin:
        return True
    return any(os.path.dirname(place) == folder for place in found.submodule_search_locations or [found.origin or ""])


def _is_library(path: object) -> bool:
    return str(path).startswith(os.path.dirname(os.__file__)) or "-packages" in str(path)


def import_module(where: str) -> ModuleType:
    path = Path(where).expanduser()
    if path.suffix == ".py" and not path.is_file():
        raise AnalysisError(f"no file named {where!r}; check the path before the colon")
    try:
        if path.suffix == ".py":
            return _import_file(path.resolve())
        _search(os.getcwd())
        return importlib.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise AnalysisError(
                f"no Python module named {error.name!r}; before the colon comes timm, hf, a file.py or a package.module"
            ) from None
        raise ImportFailed(f"importing {where} raised {explain(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """As a member of its package if it has one, so that relative imports work; else as a script sees its folder."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    _search(os.getcwd())
    _search(str(root))
    if len(parts) > 1:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = importlib.import_module(".".join(parts))
        if Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"another package named {parts[0]!r} is already imported, from {module.__file__}")
        return module
    # Two files of one name may be compared, and a file may be named as a library is.
    name = f"_model_{len(sys.modules)}_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path, loader=_Rerun(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # it may hold weights
        raise
    module = _imported[str(path)] = sys.modules[name]
    return module


def _search(folder: str) -> None:
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    importlib.invalidate_caches()


def explain(error: BaseException) -> str:
    """The error, with the last line of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    library = (os.path.dirname(os.__file__), str(Path(__file__).parents[2]), "<")
    own = [frame for frame in frames if not frame.filename.startswith(library) and "-packages" not in frame.filename]
    place = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {error}"
