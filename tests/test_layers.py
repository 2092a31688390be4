"""Data flows one way, and imports with it."""

import ast
import functools
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A part may import from those before it.
WITHOUT_TORCH = """
    handles errors notes progress lookalikes graph analysis predict render files report estimates plans comparison
    scaling testing
""".split()
WITH_TORCH = """
    trace api batches caveats remedies tensor_parallel spreading estimator largest planner measure tables compat
    thop ptflops cli
""".split()
ORDER = [*WITHOUT_TORCH, *WITH_TORCH]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("analyzer", "handles")
    for path in (ROOT / package).rglob("*.py")
}


@functools.cache
def imports(module):
    """All that it imports, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in FILES else node.module for name in names)
    return found


def part(module):
    return module.split(".")[module.startswith("analyzer.")]


@pytest.mark.parametrize("module", sorted(set(FILES) - {"analyzer", "analyzer.__main__"}))
def test_imports_go_one_way(module):
    allowed = ORDER[: ORDER.index(part(module)) + 1]
    assert [name for name in imports(module) if name in FILES and part(name) not in allowed] == []
    if part(module) in WITHOUT_TORCH:
        assert "torch" not in {name.partition(".")[0] for name in imports(module)}


# Likewise inside the tracer.
TRACE_ORDER = """
    torch_internals interrupts tensors plain_objects operators storages placements devices kernels outcomes retry
    weights scopes callables job hints whole_reach isolation pretence recording standins generation dispatch jit fx
""".split()


@pytest.mark.parametrize("module", sorted(name for name in FILES if name.startswith("analyzer.trace.")))
def test_imports_go_one_way_inside_the_tracer(module):
    allowed = TRACE_ORDER[: TRACE_ORDER.index(module.split(".")[2]) + 1]
    used = {name for name in imports(module) if name.startswith("analyzer.trace")}
    assert [name for name in used if name == "analyzer.trace" or name.split(".")[2] not in allowed] == []


def test_no_import_cycle():
    graph = {module: imports(module) & FILES.keys() for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_importing_changes_nothing_in_the_process():
    code = """
import logging, os, random, sys, warnings
import analyzer
assert "torch" not in sys.modules
import torch

def state():
    modules = torch.nn.modules.module
    return (
        torch.get_rng_state().tolist(), random.getstate(), list(warnings.filters), warnings.showwarning,
        list(logging.root.handlers), dict(os.environ), sys.getrecursionlimit(), sys.excepthook, sys.stdout,
        torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled(),
        dict(vars(torch.nn.Module)), dict(vars(torch.Tensor)), len(modules._global_forward_hooks),
    )

before = state()
from analyzer import *
assert [(old, new) for old, new in zip(before, state()) if old != new] == []
assert not {"torch._dynamo", "matplotlib", "torchvision", "transformers", "sympy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_file_that_hides_the_handles_package_is_named(tmp_path):
    (tmp_path / "handles.py").touch()
    command = [sys.executable, "-c", "from analyzer import analyze"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert b"handles.py hides flop-analyzer's package" in done.stderr
