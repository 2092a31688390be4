"""What an operator exchanges with other processes."""

from __future__ import annotations

from typing import Any, NamedTuple

from handles.names import out_of_place
from handles.records import Op, TensorSpec

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")


class Collective(NamedTuple):
    kind: str  # one of KINDS
    nbytes: int  # of the whole tensor: an all-gather's result, a reduce-scatter's input
    group_size: int  # 0 if the tracer could not tell


_RESULT = ""  # in place of an argument's name
# An operator's kind, and the argument that holds its whole tensor. One with a root has the kind that moves as much.
_OPERATORS: dict[str, tuple[str, str]] = {
    "c10d::allreduce": ("all_reduce", "tensors"),
    "c10d::allreduce_coalesced": ("all_reduce", "tensors"),
    "c10d::allgather": ("all_gather", "output_tensors"),
    "c10d::_allgather_base": ("all_gather", "output_tensor"),
    "c10d::allgather_coalesced": ("all_gather", "output_lists"),
    "c10d::allgather_into_tensor_coalesced": ("all_gather", "outputs"),
    "c10d::reduce_scatter": ("reduce_scatter", "input_tensors"),
    "c10d::_reduce_scatter_base": ("reduce_scatter", "input_tensor"),
    "c10d::reduce_scatter_tensor_coalesced": ("reduce_scatter", "inputs"),
    "c10d::alltoall": ("all_to_all", "input_tensors"),
    "c10d::alltoall_base": ("all_to_all", "input"),
    "c10d::broadcast": ("broadcast", "tensors"),
    "c10d::reduce": ("broadcast", "tensors"),
    "c10d::send": ("send", "tensors"),
    "c10d::recv": ("send", "tensors"),
    "c10d::recv_any_source": ("send", "tensors"),
    "_c10d_functional::all_reduce": ("all_reduce", "input"),
    "_c10d_functional::all_reduce_coalesced": ("all_reduce", "inputs"),
    "_c10d_functional::all_gather_into_tensor": ("all_gather", _RESULT),
    "_c10d_functional::all_gather_into_tensor_out": ("all_gather", _RESULT),
    "_c10d_functional::all_gather_into_tensor_coalesced": ("all_gather", _RESULT),
    "_c10d_functional::reduce_scatter_tensor": ("reduce_scatter", "input"),
    "_c10d_functional::reduce_scatter_tensor_out": ("reduce_scatter", "input"),
    "_c10d_functional::reduce_scatter_tensor_coalesced": ("reduce_scatter", "inputs"),
    "_c10d_functional::all_to_all_single": ("all_to_all", "input"),
    "_c10d_functional::broadcast": ("broadcast", "input"),
    "_c10d_functional::isend": ("send", "tensor"),
    "_c10d_functional::irecv": ("send", "tensor"),
    "_c10d_functional::batch_p2p_ops": ("send", "tensors"),
    "_c10d_functional_autograd::all_gather_into_tensor": ("all_gather", _RESULT),
    "_c10d_functional_autograd::reduce_scatter_tensor": ("reduce_scatter", "input"),
    "_c10d_functional_autograd::all_to_all_single": ("all_to_all", "input"),
    "_dtensor::shard_dim_alltoall": ("all_to_all", "input"),
}
# Only the root holds the whole tensor of these. The argument is one rank's part.
_BY_PARTS = {
    "c10d::gather": ("all_gather", "input_tensors"),
    "c10d::gather_into_tensor": ("all_gather", "input_tensor"),
    "c10d::scatter": ("reduce_scatter", "output_tensors"),
}
NAMES = (*_OPERATORS, *_BY_PARTS)


def collective_of(op: Op) -> Collective | None:
    """None for an operator that exchanges nothing. The tracer adds ``group_size`` to the arguments that lack it.

    >>> part, whole = TensorSpec((5, 3)), TensorSpec((20, 3))
    >>> collective_of(Op("_c10d_functional::all_gather_into_tensor", (part,), (whole,), {"group_size": 4}))
    Collective(kind='all_gather', nbytes=240, group_size=4)
    """
    if op.name.startswith("aten::"):
        return None
    name = out_of_place(op.name)
    if (found := _OPERATORS.get(name) or _BY_PARTS.get(name)) is None:
        return None
    (kind, argument), group_size = found, op.args.get("group_size") or 0
    nbytes = _size(op.args.get(argument) if argument else op.outputs)
    return Collective(kind, nbytes * max(group_size, 1) if name in _BY_PARTS else nbytes, group_size)


def _size(value: Any) -> int:
    return value.nbytes if isinstance(value, TensorSpec) else sum(map(_size, value or ()))
