"""Refuse the calls that torch's real kernels refuse and its meta kernels let through."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.operators import Operator
from analyzer.trace.standins.layout import miniature
from analyzer.trace.tensors import CPU, swap, tensors_in

_CONVOLUTION = re.compile(r"aten::(conv(_transpose)?\dd|_?convolution)")
_PRODUCT = re.compile(r"aten::(b?add)?b?m[mv]_?|aten::v?dot")
_NORM = re.compile(r"aten::native_(layer|group|batch)_norm")
_FLOATS_ONLY = re.compile(
    r"aten::(_(log_)?softmax|gelu|silu|native_(layer|group|batch)_norm|upsample_\w*(linear|cubic)\dd)"
)
# What can be wrong with a call of these is the same at any size.
_SIZE_BLIND = frozenset(
    f"aten::{name}"
    for name in "gelu masked_fill masked_fill_ masked_scatter masked_scatter_ complex uniform_ bucketize".split()
)
# These read an input while they write, and so cannot write over it.
_NEEDS_SEPARATE_OUTPUT = frozenset(f"aten::{name}" for name in "cat gather take index_select kthvalue".split())


def check_call(operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[Any]) -> None:
    """For a call that torch's meta kernel has taken. Raises what the real one would."""
    if _CONVOLUTION.fullmatch(operator.name):
        return _check_convolution(operator.name, {**operator.defaults, **operator.bind(args, kwargs)})
    if operator.name == "aten::multinomial":
        return _check_multinomial(args[0], kwargs.get("out"))
    if operator.is_composite or not operator.is_builtin or not given:
        return
    if operator.name.endswith("_backward"):  # autograd's own call, whose float32 statistics the CPU might refuse
        return
    if operator.name == "aten::_chunk_cat":  # it casts as it copies, and would warn of a miniature's size
        return
    if given[0].dtype in (torch.int32, torch.int64, torch.bool) and _FLOATS_ONLY.fullmatch(operator.name):
        raise RuntimeError(f"{operator.name.removeprefix('aten::')} takes floating-point numbers, not {given[0].dtype}")
    named = operator.bind(args, kwargs)
    if len({tensor.dtype for tensor in given}) > 1:
        _check_dtypes(operator.name, tensors_in(args))
    # A few operators, such as stack, take a dimension that their input lacks. The real kernel knows which.
    lacks_dim = type(named.get("dim")) is int and not -given[0].dim() <= named["dim"] < given[0].dim()
    if lacks_dim and isinstance(error := _error_in_miniature(operator, args, kwargs), IndexError):
        raise error
    dtypes = {tensor.dtype for tensor in given if tensor.is_floating_point()}
    written = tensors_in([*map(named.get, operator.written)])
    if operator.name in _SIZE_BLIND:
        if (error := _error_in_miniature(operator, args, kwargs)) and not isinstance(error, NotImplementedError):
            raise error
    elif (len(dtypes) > 1 and "pointwise" not in operator.tags) or any(map(_overlaps_itself, written)):
        # Miniatures may fail for their size. If they pass once they are dense and of one dtype, size was not the cause.
        error = _error_in_miniature(operator, args, kwargs)
        if error and not _error_in_miniature(operator, args, kwargs, tidy=True):
            raise error


def check_output_is_separate(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> None:
    """This depends on storages, and so is no part of a plan."""
    if operator.name in _NEEDS_SEPARATE_OUTPUT:
        outputs = tensors_in([kwargs.get(name) for name in operator.written])
        if any(_overlap(output, tensor) for output in outputs for tensor in tensors_in(args)):
            raise RuntimeError(f"{operator.name} cannot write its result over one of its inputs")


def _overlap(first: Any, second: Any) -> bool:
    if first.standin_storage is not second.standin_storage or not (first.is_contiguous() and second.is_contiguous()):
        return False
    starts = [tensor.standin_layout.offset * tensor.itemsize for tensor in (first, second)]
    return max(starts) < min(first.standin_layout.nbytes, second.standin_layout.nbytes)


def _overlaps_itself(tensor: Any) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.standin_layout.strides))


def _error_in_miniature(operator: Operator, args: tuple, kwargs: dict[str, Any], tidy: bool = False) -> Any:
    def shrink(tensor: Any) -> Tensor:
        small = miniature(tensor.standin_layout, CPU if tensor.is_cuda else tensor.device)
        small = small if small.is_floating_point() else small.zero_()  # a valid index, or a mask that any source fills
        return (small.float() if small.is_floating_point() else small).contiguous() if tidy else small

    args, kwargs = swap((args, kwargs), Tensor, shrink)
    if "generator" in operator.parameters:
        with suppress(IndexError):
            kwargs["generator"] = torch.Generator(tensors_in(args)[0].device)
    try:
        operator.func(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return error
    return None


def _check_dtypes(name: str, operands: list[Tensor]) -> None:
    if _PRODUCT.fullmatch(name) and operands[-2].dtype != operands[-1].dtype:
        raise RuntimeError(f"a product needs operands of one dtype, not {operands[-2].dtype} and {operands[-1].dtype}")
    if name == "aten::binary_cross_entropy" and operands[0].dtype != operands[1].dtype:
        raise RuntimeError(f"binary_cross_entropy needs a target of {operands[0].dtype}, not {operands[1].dtype}")
    if _NORM.fullmatch(name):
        x, *parameters = operands
        allowed = {x.dtype, torch.float32 if x.itemsize == 2 else x.dtype}
        if other := next((tensor.dtype for tensor in parameters if tensor.dtype not in allowed), None):
            raise RuntimeError(f"a norm with parameters of {other} cannot take an input of {x.dtype}")


def _check_multinomial(weights: Tensor, out: Tensor | None) -> None:
    if weights.shape[-1] > 1 << 24:  # float32 tells no more integers apart
        raise RuntimeError(f"multinomial: {weights.shape[-1]} categories are more than torch's limit of 2^24")
    if out is not None and out.dtype is not torch.int64:
        raise RuntimeError(f"multinomial: out must be int64, not {out.dtype}")


def _check_convolution(name: str, a: dict[str, Any]) -> None:
    # [batch, in, *size] * [out, in / groups, *kernel], or transposed [in, out / groups, *kernel]
    x, weight, bias, groups = a["input"], a["weight"], a["bias"], a["groups"]
    transposed = "transpose" in name or a.get("transposed")
    rank, padding = weight.dim() - 2, () if isinstance(a["padding"], str) else a["padding"]
    wanted, made = (weight.shape[0], weight.shape[1] * groups)[:: 1 if transposed else -1]
    extra = zip(*([*a[key]] * rank for key in ("output_padding", "stride", "dilation"))) if transposed else ()
    problems = {
        f"the weight {list(weight.shape)} takes {wanted} channels, but the input has {x.shape[-rank - 1]}": (
            x.shape[-rank - 1] != wanted
        ),
        f"the weight's {weight.shape[0]} channels do not divide into {groups} groups": weight.shape[0] % groups,
        f"the bias must have {made} elements": bias is not None and tuple(bias.shape) != (made,),
        f"the input is {x.dtype}, but the weight or bias is not": any(
            t.dtype != x.dtype for t in tensors_in([weight, bias])
        ),
        "stride and dilation must be positive": min(*a["stride"], *a["dilation"]) < 1,
        "padding must not be negative": min(padding, default=0) < 0,
        "output padding must be less than the stride or the dilation": any(p >= max(s, d) for p, s, d in extra),
    }
    for problem, is_found in problems.items():
        if is_found:
            raise RuntimeError(f"{name.removeprefix('aten::')}: {problem}")
