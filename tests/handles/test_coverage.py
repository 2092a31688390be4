"""No operator forgotten: the handles against the operators of the installed torch."""

import inspect
import re
from functools import cache

import pytest
import torch
import torchvision  # noqa: F401  (registers its operators)

from handles import Op
from handles.names import out_of_place
from handles.registry import BUILT_IN, HandleSet

FAMILIES = {
    "product": r"mm$|matmul|mv$|dot$|linear($|_)|einsum|^(addr|outer|inner|kron)$",
    "convolution": r"conv(?!ert)",
    "attention": r"attention|transformer",
    "recurrent": r"rnn|lstm|gru",
    "norm": r"norm($|_)",
    "pooling": r"pool",
    "resampling": r"upsample|grid_",
}

# Their work depends on the values, or nothing in a model's forward or backward pass calls them.
UNKNOWN = """
    from_file glu_backward_jvp glu_jvp linalg_matrix_sqrth linalg_polar miopen_ctc_loss shallow_copy_data
"""


@cache
def kernels():
    """Each overload that the dispatcher knows and that is not made of other operators, as an Op with its tags."""
    found = []
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        if not name.startswith("aten::") or torch._C._dispatch_has_kernel_for_dispatch_key(
            full_name, "CompositeImplicitAutograd"
        ):
            continue
        operator = getattr(getattr(torch.ops.aten, name[6:]), overload or "default")
        tags = {tag.name for tag in operator.tags}
        if any(result.alias_info and not result.alias_info.is_write for result in operator._schema.returns):
            tags.add("view")
        if not any(argument.is_out for argument in operator._schema.arguments):
            found.append(Op(name, tags=frozenset(tags)))
    return found


def public(op):
    return not op.name.startswith("aten::_")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator_of_a_family_has_a_handle_by_name(family):
    names = {op.name for op in kernels() if re.search(FAMILIES[family], out_of_place(op.name[6:]))}
    assert names
    assert {name for name in names if not HandleSet().names(name)} <= {"aten::_compute_linear_combination"}


def test_every_other_public_operator_is_known_by_name_or_tag():
    missing = {out_of_place(op.name[6:]) for op in kernels() if public(op) and not HandleSet().knows(op)}
    assert missing - set(UNKNOWN.split()) == set()


def test_no_tagged_operator_is_left_to_a_rule_that_does_not_fit():
    """A tag's rule reads one output: a backward kernel or a fused operator needs its own formula."""
    by_tag = {op.name for op in kernels() if "pointwise" in op.tags and not HandleSet().names(op.name)}
    assert by_tag
    assert {name for name in by_tag if "backward" in name} == set()


def test_every_argument_that_a_formula_needs_is_in_the_schema():
    checked, missing = 0, set()
    for name, rule in BUILT_IN.items():
        for parameter in inspect.signature(rule.formula).parameters.values():
            source = rule.bound.get(parameter.name, None if parameter.name in ("op", "x", "out") else parameter.name)
            if not isinstance(source, str) or parameter.default is not parameter.empty:
                continue
            for schema in torch._C._jit_get_schemas_for_operator(name):
                full_name = f"{name}.{schema.overload_name}".rstrip(".")
                if torch._C._dispatch_has_kernel(full_name) and not any(
                    argument.is_out for argument in schema.arguments
                ):
                    checked += 1
                    if source not in {argument.name for argument in schema.arguments}:
                        missing.add((full_name, source))
    assert checked
    assert missing == set()


def test_nothing_that_torch_tags_as_arithmetic_is_free_by_accident():
    free = {
        out_of_place(op.name[6:])
        for op in kernels()
        if op.tags & {"pointwise", "reduction"}
        and (rule := BUILT_IN.get(op.name))
        and rule.formula.__module__ == "handles.free"
    }
    selecting = (
        r"(bitwise|logical)_\w+|__\w+__|is\w+|[lg][te]|eq|ne|equal|signbit|all|any|arg(max|min)|count_nonzero|gcd|lcm"
    )
    assert {name for name in free if not re.fullmatch(selecting, name)} <= {
        "clone",
        "where",
        "masked_fill",
        "nan_to_num",
        "heaviside",
    }
