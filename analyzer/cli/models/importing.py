"""Import the user's own code, and say where it failed."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from analyzer.errors import AnalysisError


class ImportFailed(AnalysisError):
    """The user's code raised as it was imported."""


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
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # it may hold weights
        raise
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
