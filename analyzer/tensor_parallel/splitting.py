"""Make a weightless copy of a job's model, and divide it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from analyzer.errors import AnalysisError, ModelError
from analyzer.tensor_parallel.plans import Plan, general_name, plan_for
from analyzer.tensor_parallel.styles import leaves_output_divided
from analyzer.tensor_parallel.widths import Width, require_division, widths_of
from analyzer.trace import Job, no_collection
from analyzer.trace.isolation.callables import CallableCopier
from analyzer.trace.isolation.copying import Copier
from analyzer.trace.isolation.patches import PatchSet
from analyzer.trace.scopes.tree import Tree, distinct_parameters
from analyzer.trace.torch_internals.dtensor import local_part
from analyzer.trace.torch_internals.fake_mesh import fake_mesh, parallel_loss, rank_questions
from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.objects import parameters_of
from analyzer.trace.weights.quantized import mark_packed, packings_of

_WHOLE_SHARE = 0.25  # of the parameters. A plan that leaves more than this whole gets a note
_RANKS_OF_TRANSFORMERS = "_tp_size"  # by which it sizes a static cache that it makes beforehand
_AS_FIRST_RANK = PatchSet(lambda: [(*place, lambda *_: 0) for place in rank_questions()])
_UNREACHABLE = (
    "the function reaches a module in a way that cannot be led to a divided copy of it; pass the model itself, or "
    "give it to the function as an input"
)


@dataclass
class RankJob(Job):
    notes: tuple[str, ...] = ()

    def take_in_strays(self) -> bool:
        """A module that is found only as the function runs is the user's own, and whole."""
        if super().take_in_strays():
            raise AnalysisError(_UNREACHABLE)
        return False


@contextmanager
def split(job: Job, tensor_plan: Mapping[str, Any] | None, ranks: int) -> Iterator[Job]:
    plan = plan_for(job, tensor_plan)
    widths = widths_of(job.tree, plan.entries)
    require_division(job.tree, widths, ranks)
    loss = parallel_loss() if _has_parallel_loss(plan) else nullcontext()
    with fake_mesh(ranks, job.device or "cpu") as mesh, _AS_FIRST_RANK.applied(True), loss:
        # Tensors that are made under inference mode could not be trained.
        with no_collection, no_function_modes(), torch.inference_mode(False):
            modules, args, kwargs = _weightless_copy(job)
            notes = _share_out_heads(job.tree, modules, widths, ranks)
            _divide(job.tree, modules, plan, mesh)
            rank_job = _job_for(job, modules, args, kwargs)
            rank_job.notes = (*plan.notes, *notes, *_notes_on_whole(job.tree, modules))
        try:
            yield rank_job
        except ModelError as error:
            hint = (
                f"This is one of {ranks} tensor-parallel ranks. After a colwise layer, the model sees only this rank's "
                "part of the width until a rowwise one, and must take sizes from its tensors, as view(..., -1) does"
            )
            error.args = (error.args[0], f"{error.args[1].rstrip('.')}. {hint}")
            raise


def _has_parallel_loss(plan: Plan) -> bool:
    """Whether the last colwise layer hands on its divided logits as a DTensor."""
    colwise = [style for _, style in sorted(plan.entries.items()) if isinstance(style, ColwiseParallel)]
    return bool(colwise) and leaves_output_divided(colwise[-1]) and not colwise[-1].use_local_output


def _weightless_copy(job: Job) -> tuple[list[nn.Module], tuple, dict[str, Any]]:
    """Buffers and inputs keep their values, which masks and positions need. No tracer writes to them."""

    def twin(tensor: Tensor, is_input: bool) -> Tensor:
        if type(tensor) is not nn.Parameter:
            return tensor.detach().requires_grad_(tensor.requires_grad) if type(tensor) is Tensor else tensor
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return nn.Parameter(empty, tensor.requires_grad)

    copier = CallableCopier(twin, job.subject.reach) if job.subject else Copier(twin)
    modules = copier.copy_model(job.tree.objects)
    args, kwargs = copier.copy_inputs((job.args, job.kwargs)) if job.subject else (job.args, job.kwargs)
    return modules, args, kwargs


def _share_out_heads(tree: Tree, modules: Sequence[nn.Module], widths: list[Width], ranks: int) -> list[str]:
    """Torch leaves it to the user to tell a module of its own number of heads. Gives the notes on that."""
    changed: dict[str, None] = {}
    for size, _, index, attribute, _ in widths:
        if attribute:
            vars(modules[index])[attribute] = size // ranks
            changed[f"{general_name(tree.names[index])}.{attribute}".lstrip(".")] = None
    for module in modules:
        if hasattr(type(module), _RANKS_OF_TRANSFORMERS):
            vars(module)[_RANKS_OF_TRANSFORMERS] = ranks
    return [f"{name} is set to one GPU's share of the heads, as a real run has to set it." for name in changed]


def _divide(tree: Tree, modules: Sequence[nn.Module], plan: Plan, mesh: Any) -> None:
    before = [dict(parameters_of(module)) for module in modules]
    for index, style in plan.entries.items():
        if isinstance(style, (ColwiseParallel, RowwiseParallel, SequenceParallel)):
            _buffers_to_meta(modules[index])
        try:
            parallelize_module(modules[index], mesh, copy.copy(style), src_data_rank=None)  # which changes the style
        except Exception as error:
            name = tree.names[index] or "the model"
            raise AnalysisError(f"{type(style).__name__} failed on {name}: {type(error).__name__}: {error}") from error
    # Torch makes a new parameter for each layer, which unties weights, and trains those that were frozen.
    shards: dict[int, Any] = {}
    for module, wholes in zip(modules, before):
        for name, whole in wholes.items():
            if isinstance(shard := parameters_of(module).get(name), DTensor):
                parameters_of(module)[name] = shards.setdefault(id(whole), shard).requires_grad_(whole.requires_grad)
                _keep_packing(whole, shard)


def _buffers_to_meta(layer: nn.Module) -> None:
    """Torch's styles would move them to the mesh's device."""
    for module in layer.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to("meta"))


def _keep_packing(whole: Tensor, shard: DTensor) -> None:
    for packing in packings_of([whole]).values():
        local = local_part(shard)
        mark_packed(
            local, packing._replace(nbytes=packing.nbytes * local.numel() // packing.numel, numel=local.numel())
        )


def _job_for(job: Job, modules: Sequence[nn.Module], args: tuple, kwargs: dict[str, Any]) -> RankJob:
    model = vars(modules[0])["forward"] if job.subject else modules[0]
    given = {field.name: getattr(job, field.name) for field in fields(Job)}
    given.update(model=model, args=args, kwargs=kwargs, subject=None)
    rank_job = RankJob(**given)
    originals = set(map(id, job.tree.objects))
    if rank_job.tree.names != job.tree.names or not originals.isdisjoint(map(id, rank_job.tree.objects)):
        raise AnalysisError(_UNREACHABLE if job.subject else "a style in tensor_plan= adds or removes modules")
    return rank_job


def _notes_on_whole(tree: Tree, modules: Sequence[nn.Module]) -> Iterator[str]:
    total, whole = 0, Counter[str]()
    for index, _, weight in distinct_parameters(tree, modules):
        total += weight.numel()
        if not isinstance(weight, DTensor) or weight.placements[0].is_replicate():
            whole[general_name(tree.names[index]) or "the root"] += weight.numel()
    if whole.total() == total:
        raise AnalysisError("tensor_plan= divides no weight, so every GPU would do all the work")
    if whole.total() > _WHOLE_SHARE * total:
        yield (
            f"The tensor-parallel plan leaves {whole.total() / total:.0%} of the parameters whole on every GPU, the "
            f"largest part in {whole.most_common(1)[0][0]}."
        )
