"""The style that each name in a plan stands for: torch's own where it has one, and otherwise a few hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from analyzer.errors import AnalysisError
from analyzer.trace.torch_internals.objects import parameters_of

SEQUENCE = Shard(1)  # of (batch, sequence, width)
_SET_ASIDE = "_flop_analyzer_parameters"


@dataclass
class OnShards(ParallelStyle):
    """The module's code runs on this rank's shards as plain tensors. So any module will do, such as stacked experts."""

    dims: Mapping[str, int] = field(default_factory=dict)  # of the parameters that are divided
    packed: tuple[str, ...] = ()  # those that hold two matrices, each of which is divided
    sums_input_gradients: bool = False
    sums_weight_gradients: bool = False
    sums_output: bool = False

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        parameters = parameters_of(module)
        for name, dim in self.dims.items():
            shard = distribute_tensor(parameters[name], device_mesh, [Shard(dim)], src_data_rank=None)
            parameters[name] = nn.Parameter(shard, shard.requires_grad)
        if self.dims or self.sums_weight_gradients:
            module.register_forward_pre_hook(partial(_use_shards, device_mesh, self.sums_weight_gradients))
            module.register_forward_hook(_restore_parameters, always_call=True)
        if self.sums_input_gradients:
            module.register_forward_pre_hook(partial(_sum_input_gradients, device_mesh), with_kwargs=True)
        if self.sums_output:
            module.register_forward_hook(partial(_sum_output, device_mesh))
        return module


def _use_shards(mesh: Any, sums_gradients: bool, module: nn.Module, args: tuple) -> None:
    parameters = parameters_of(module)
    vars(module)[_SET_ASIDE] = dict(parameters)
    for name, weight in parameters.items():
        if isinstance(weight, DTensor):
            parameters[name] = weight.to_local()
        elif sums_gradients:
            parameters[name] = _with_summed_gradient(mesh, weight)


def _restore_parameters(module: nn.Module, args: tuple, output: Any) -> None:
    parameters_of(module).update(vars(module).pop(_SET_ASIDE, {}))


def _with_summed_gradient(mesh: Any, value: Any) -> Any:
    """For what every rank has whole and uses for its own part of the work."""
    if not (isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()):
        return value
    whole = value if isinstance(value, DTensor) else DTensor.from_local(value, mesh, [Replicate()], run_check=False)
    return whole.to_local(grad_placements=[Partial()])


def _sum_input_gradients(mesh: Any, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    summed = partial(_with_summed_gradient, mesh)
    return tuple(map(summed, args)), {name: summed(value) for name, value in kwargs.items()}


def _sum_output(mesh: Any, module: nn.Module, args: tuple, output: Any) -> Any:
    if isinstance(output, tuple):
        return _sum_output(mesh, module, args, output[0]), *output[1:]
    part = output if isinstance(output, DTensor) else DTensor.from_local(output, mesh, [Partial()], run_check=False)
    return _Writable.apply(part.redistribute(placements=[Replicate()]).to_local())


class _Writable(torch.autograd.Function):
    """DTensor's local part is a view that autograd forbids writing to, as Llama 4 does with a layer's output."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _writable_output(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
    return _Writable.apply(output) if output.requires_grad and not isinstance(output, DTensor) else output


class GatherSequence(ParallelStyle):
    """Gathers the module's first tensor, by position or by name, once for all the layers inside that read it."""

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        module.register_forward_pre_hook(partial(_gather_first, device_mesh), with_kwargs=True)
        return module


def _gather_first(mesh: Any, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if args:
        return (_gathered(mesh, args[0]), *args[1:]), kwargs
    name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
    return args, {**kwargs, name: _gathered(mesh, kwargs[name])}


def _gathered(mesh: Any, part: Tensor) -> Tensor:
    if not isinstance(part, DTensor):
        part = DTensor.from_local(part, mesh, [SEQUENCE], run_check=False)
    return part.redistribute(placements=[Replicate()])


class _LatentProjection(ParallelStyle):
    """Of multi-head latent attention. The rotary part of its output goes straight to this rank's heads."""

    def __init__(self, rotary_width: int) -> None:
        self._rotary_width = rotary_width

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        module.register_forward_hook(partial(_sum_rotary_gradient, device_mesh, self._rotary_width))
        return module


def _sum_rotary_gradient(mesh: Any, width: int, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
    latent, rotary = output.split([output.shape[-1] - width, width], dim=-1)
    return torch.cat([latent, _with_summed_gradient(mesh, rotary)], dim=-1)


class Colwise(ColwiseParallel):
    """Gathers an input that is divided along the sequence, where torch's style has to be told of that beforehand."""

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        module.register_forward_pre_hook(_gather_if_divided)
        super()._apply(module, device_mesh).register_forward_hook(_writable_output)
        return module


class Rowwise(RowwiseParallel):
    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        super()._apply(module, device_mesh).register_forward_hook(_writable_output)
        return module


def _gather_if_divided(module: nn.Module, args: tuple) -> tuple | None:
    if args and isinstance(args[0], DTensor) and not args[0].placements[0].is_replicate():
        return args[0].redistribute(placements=[Replicate()]), *args[1:]
    return None


class PackedColwise(Colwise):
    """For two matrices in one weight. A rank has a part of each, which costs what any part of that size does."""


def has_stacked_experts(module: nn.Module) -> bool:
    stacked = {name for name, weight in parameters_of(module).items() if weight is not None and weight.ndim == 3}
    return "down_proj" in stacked and not stacked.isdisjoint(("gate_up_proj", "up_proj"))


def _experts(module: nn.Module, parent: nn.Module) -> OnShards:
    """Every rank has every expert, at a part of its width."""
    if not has_stacked_experts(module):
        raise AnalysisError("it has no stacked weights named down_proj, and gate_up_proj or up_proj")
    weights = {name: weight for name, weight in parameters_of(module).items() if weight is not None}
    up, down = weights.get("gate_up_proj", weights.get("up_proj")), weights["down_proj"]
    # up: (experts, inner, hidden) and down: (experts, hidden, inner), or both transposed
    is_transposed = getattr(module, "is_transposed", up.shape[2] != down.shape[1])  # type: ignore[union-attr]
    dims = dict.fromkeys(("gate_up_proj", "gate_proj", "up_proj"), 2 if is_transposed else 1)
    dims |= {f"{name}_bias": 1 for name in dims} | {"down_proj": 1 if is_transposed else 2}
    dims = {name: dim for name, dim in dims.items() if name in weights}
    return OnShards(dims, ("gate_up_proj",), sums_input_gradients=True, sums_output=True)


def _local(module: nn.Module, dims: dict[str, int]) -> OnShards:
    return OnShards({name: dim for name, dim in dims.items() if parameters_of(module).get(name) is not None})


def _rowwise(module: nn.Module, **options: Any) -> RowwiseParallel:
    """An embedding's input is the token ids, which every rank has."""
    return Rowwise(input_layouts=Replicate() if isinstance(module, nn.Embedding) else None, **options)


def _latent_projection(module: nn.Module, parent: nn.Module) -> _LatentProjection:
    if not isinstance(width := getattr(parent, "qk_rope_head_dim", None), int):
        raise AnalysisError("its parent has no qk_rope_head_dim")
    return _LatentProjection(width)


# From a module and its parent. The names are transformers', but for the last four.
STYLES: dict[str, Callable[[nn.Module, nn.Module], ParallelStyle]] = {
    "colwise": lambda module, _: Colwise(),
    "rowwise": lambda module, _: _rowwise(module),
    "colwise_gather_output": lambda module, _: Colwise(output_layouts=Replicate()),
    "rowwise_split_input": lambda module, _: Rowwise(input_layouts=Replicate()),
    "packed_colwise": lambda module, _: PackedColwise(),
    "local_colwise": lambda module, _: _local(module, {"weight": 0, "bias": 0}),
    "local_rowwise": lambda module, _: _local(module, {"weight": 1}),
    "all_reduce": lambda module, _: OnShards(sums_output=True),
    "replicate": lambda module, _: OnShards(),
    "replicated_with_grad_allreduce": lambda module, _: OnShards(sums_weight_gradients=True),
    "moe_tp_experts": lambda module, _: OnShards(sums_input_gradients=True, sums_output=True),
    "mla_kv_a_proj": _latent_projection,
    "sequence_parallel": lambda module, _: SequenceParallel(),
    "rowwise_scatter_sequence": lambda module, _: _rowwise(module, output_layouts=SEQUENCE, use_local_output=False),
    "gather_sequence": lambda module, _: GatherSequence(),
    "colwise_parallel_loss": lambda module, _: Colwise(use_local_output=False),
    "experts": _experts,
}
OTHER_NAMES = {
    "colwise_rep": "colwise_gather_output",
    "embedding_colwise": "colwise_gather_output",
    "unit_colwise": "colwise",
    "rowwise_rep": "rowwise_split_input",
    "embedding_rowwise": "rowwise",
    "unit_rowwise": "rowwise",
    "gather": "all_reduce",
    "local": "replicate",
    "local_params": "replicate",
}
# For a pattern that names a parameter: the dimension that is divided, from the end. A vector has only one.
PARAMETER_DIMS = {
    **dict.fromkeys(("colwise", "packed_colwise", "local_colwise"), -2),
    **dict.fromkeys(("rowwise", "packed_rowwise", "local_rowwise", "local_packed_rowwise"), -1),
}
EXPERT_PARALLEL = ("grouped_gemm", "ep_router", "ep_dispatch_experts")


def divided_dims(module: nn.Module, style: ParallelStyle) -> Mapping[str, int]:
    """The dimension of each of the module's own parameters that the style divides. A user's own class does not tell."""
    if isinstance(style, OnShards):
        return style.dims
    if isinstance(style, (ColwiseParallel, RowwiseParallel)):
        return {"weight": int(isinstance(style, RowwiseParallel) != isinstance(module, nn.Embedding))}
    return {}


def leaves_output_divided(style: ParallelStyle) -> bool:
    """Whether what follows the layer sees only this rank's part of the output's width."""
    if isinstance(style, OnShards):
        return style.dims.get("weight") == 0 and not style.sums_output
    return isinstance(style, ColwiseParallel) and style.output_layouts[0] in (Shard(-1), Shard(2))
