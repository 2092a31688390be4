import subprocess
import sys
from pathlib import Path

import pytest
import torch

import handles
from handles import Cost, Op, TensorSpec, get_shape, register, registry
from handles.registry import HandleSet
from handles.table import Table

A, B, OUT = TensorSpec((5, 7)), TensorSpec((7, 3)), TensorSpec((5, 3))
MM = Op("aten::mm", (A, B), (OUT,), {"self": A, "mat2": B})


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize(
    "key",
    [
        "mm",
        "aten::mm",
        "aten.mm",
        "aten::mm.default",
        "aten.mm.out",
        "mm.default",
        "torch.ops.aten.mm.default",
        torch.ops.aten.mm,
        torch.ops.aten.mm.out,
    ],
    ids=repr,
)
def test_every_spelling_names_the_operator(key):
    assert HandleSet({key: lambda op: 11}).cost(MM) == Cost(macs=11)


def test_a_custom_op_object_names_its_operator():
    @torch.library.custom_op("registry_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    register(twice)(lambda op: 3)
    assert HandleSet().cost(Op("registry_test::twice")).macs == 3


def test_an_override_beats_a_registered_handle_which_beats_a_built_in_one():
    assert HandleSet().cost(MM).macs == 5 * 7 * 3
    assert not HandleSet().overrides("mm")
    register("mm", replace=True)(lambda op: 1)
    assert HandleSet().cost(MM).macs == 1
    assert HandleSet().overrides("mm")
    assert HandleSet({"mm": lambda op: 2}).cost(MM).macs == 2


def test_a_handle_covers_the_in_place_spelling_but_not_the_reverse():
    assert HandleSet({"mylib::scale": lambda op: 4}).cost(Op("mylib::scale_")).macs == 4
    assert HandleSet({"mylib::scale_": lambda op: 4}).cost(Op("mylib::scale")) is None


@pytest.mark.parametrize("taken", ["mylib.op", "aten::mm"])
def test_a_duplicate_is_refused_and_registers_nothing(taken):
    register("mylib::op")(lambda op: 1)
    with pytest.raises(ValueError, match=r"already has a handle.*replace=True"):
        register("mylib::other", taken)(lambda op: 2)
    assert not HandleSet().names("mylib::other")
    assert HandleSet().cost(Op("mylib::op")).macs == 1


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({3: len}, TypeError, "named by a string"),
        ({torch.mm: len}, TypeError, "named by a string"),
        ({"": len}, ValueError, "not an operator's name"),
        ({"a::b::c": len}, ValueError, "not an operator's name"),
        ({"mm": 3}, TypeError, "aten::mm must be a function"),
        ({"mm": len, "aten::mm.out": abs}, ValueError, "two handles"),
        ([("mm", len)], TypeError, "must map"),
    ],
)
def test_bad_overrides(overrides, error, message):
    with pytest.raises(error, match=message):
        HandleSet(overrides)


@pytest.mark.parametrize("names", [(), (lambda op: 1,)])
def test_register_needs_a_name(names):
    with pytest.raises(TypeError, match="mylib::op"):
        register(*names)


@pytest.mark.parametrize("result", [None, "3", True, 2.5, {"macs": 3}])
def test_a_result_of_another_type_is_refused(result):
    with pytest.raises(TypeError, match=r"Cost or an int|whole number"):
        HandleSet({"mm": lambda op: result}).cost(MM)


@pytest.mark.parametrize(("tag", "flops"), [("pointwise", 5 * 3), ("reduction", 5 * 7 - 5 * 3), ("view", 0)])
def test_tags_speak_for_torchs_operators_only(tag, flops):
    ours, theirs = (Op(name, (A,), (OUT,), tags=frozenset({tag})) for name in ("aten::brand_new", "mylib::op"))
    assert HandleSet().cost(ours).flops == flops
    assert HandleSet().knows(ours) and not HandleSet().names(ours.name)
    assert HandleSet().cost(theirs) is None and not HandleSet().knows(theirs)


@pytest.mark.parametrize(
    "name", ["aten::lstm_cell", "aten::gru_cell", "aten::linalg_polar", "prim::PythonOp.Scale", "prim::Loop"]
)
def test_what_hides_its_work_is_not_free(name):
    assert not HandleSet().names(name)


def test_python_ops_are_told_apart_by_their_class():
    assert not HandleSet({"prim::PythonOp.Scale": len}).overrides("prim::PythonOp.Shift")


@pytest.mark.parametrize(("name", "args"), [("softmax", {"dim": None}), ("add", {"alpha": None}), ("batch_norm", {})])
def test_a_lost_argument_is_an_error_and_not_a_guess(name, args):
    with pytest.raises(ValueError, match="not known"):
        HandleSet().cost(Op(f"aten::{name}", (A,), (A,), args))


def test_a_table_refuses_a_second_rule():
    table = Table()
    table.add("mm")(Cost)
    with pytest.raises(ValueError, match="aten::mm has two"):
        table.add("bmm aten::mm")(Cost)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_get_shape_reads_jit_values():
    graph = torch.jit.trace(lambda x: x.sum(0, keepdim=True), torch.rand(2, 3)).graph
    (node,) = graph.findAllNodes("aten::sum")
    assert [get_shape(value) for value in node.inputs()] == [[2, 3], None, None, None]
    assert get_shape(node.output()) == [1, 3]


def test_the_package_stands_alone():
    assert sorted(handles.__all__) == ["Cost", "Op", "TensorSpec", "get_shape", "register"]
    code = "import sys, handles, handles.traffic; sys.exit('torch' in sys.modules or 'analyzer' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(handles.__file__).parents[1])
