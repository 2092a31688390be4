"""``plan``: a model, a number of GPUs and a global batch to the ways of training that fit."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Any

import torch

from analyzer.batches import batch_of, is_batch_first, with_batch
from analyzer.caveats import notes_on_loop, notes_on_time, why_unlike_measured
from analyzer.errors import AnalysisError, ModelError
from analyzer.estimates import as_gpu
from analyzer.estimator import check_choices, checkpointed, job_for
from analyzer.plans import Plans
from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import Parallel, whole_number
from analyzer.predict.plans import Plan, RankBytes, divisors, layouts, leanest_layouts
from analyzer.predict.ranks.memory import RankMemory
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.ranks.timing import RankTime, why_engine
from analyzer.predict.speed.chip import has_rates
from analyzer.predict.speed.links import links_of
from analyzer.predict.training import Training
from analyzer.progress import progress_stage
from analyzer.spreading import gathers_in_half, one_rank_of, traced_replica, why_no_pipeline
from analyzer.tensor_parallel import tensor_sizes
from analyzer.trace import Job, guarded_interrupts, no_collection
from analyzer.trace.scopes.blocks import repeated_blocks
from analyzer.trace.tensors import tensors_in, torch_name
from analyzer.trace.torch_internals.clues import BATCH_OF_ONE
from handles.registry import Handle

MOST_SAMPLES = 2**32
_WORTH_A_TRACE, _TO_BE_SAFE = 0.02, 2  # the least share of the time to gain, and a factor on the gain that is expected
_LEAST_STEP, _WIDEST_STEP = 1.5, 1024  # from one micro-batch to the next. The inputs are really made that large
_OWN_PLAN = (
    "Tensor parallelism is by the model's own plan; sequence parallelism (docs/tensor-parallel.md) saves memory."
)
_OVER_PCIE = "These GPUs exchange data over PCIe, whose speed differs severalfold by host, and so may the plans' order."


def plan(
    model: Any,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    gpu: Gpu | str | os.PathLike[str],
    gpus: int,
    global_batch: int,
    autocast: torch.dtype | str | None = None,
    compiled: bool = False,
    training: Training | None = None,
    tensor_plan: Mapping[str, Any] | None = None,
    gpus_per_node: int = 8,
    network: float | str = "400Gb/s",
    handles: Mapping[Any, Handle] | None = None,
) -> Plans:
    """Search the ways to train on many GPUs, and give those that are predicted to fit, fastest first.

    >>> import torch
    >>> with torch.device("meta"):
    ...     blocks = [torch.nn.Sequential(torch.nn.Linear(32768, 32768), torch.nn.ReLU()) for _ in range(8)]
    ...     model, x = torch.nn.Sequential(*blocks), torch.empty(1, 64, 32768)
    >>> plans = plan(model, x, gpu="a100-40gb", gpus=8, global_batch=8)
    >>> any(found.parallel.shard is None and found.parallel.pipeline == 1 for found in plans)  # plain DDP cannot
    False
    >>> plans[0].parallel.gpus, plans[0].ms <= plans[-1].ms
    (8, True)

    It varies the kinds of parallelism, the micro-batch and checkpointing.

    Args:
        model, gpu, autocast, compiled, handles: as for ``estimate``.
        inputs, kwargs: a batch of any size. Its first sample is repeated for each micro-batch that is tried.
        gpus: how many there are. Every plan uses all of them.
        global_batch: the samples in one step of the optimizer, over all GPUs.
        training: the optimizer, the loss and master weights; by default, AdamW. Its ``checkpoint``, if it has one,
            holds for every plan.
        tensor_plan, gpus_per_node, network: as for ``Parallel``.
    """
    gpu, training = as_gpu(gpu), Training() if training is None else training
    check_choices(training, compiled)
    cluster = Parallel(data=whole_number("gpus", gpus), gpus_per_node=gpus_per_node, network=network)
    if (global_batch := whole_number("global_batch", global_batch)) > MOST_SAMPLES:
        raise AnalysisError(f"a global batch of {global_batch:,} is over the limit of {MOST_SAMPLES:,}")
    if training.accumulate != 1:
        raise AnalysisError("accumulate= follows from the global batch, and differs by plan; leave it out")
    if not has_rates(gpu):
        raise AnalysisError(f"plans are ranked by their time, which takes the peak_flops and bandwidth of {gpu.name}")
    job = job_for(model, inputs, kwargs, gpu=gpu, autocast=autocast, training=training, handles=handles)
    search = _Search(job, gpu, replace(cluster, tensor_plan=tensor_plan), global_batch, training, compiled)
    search.check_divides()
    with guarded_interrupts():
        plans = sorted(search.fitting(), key=lambda found: found.ms)
        smallest = None if plans else search.smallest()
    return Plans(
        plans=tuple(plans),
        model_name=type(job.model).__name__,
        gpu=gpu,
        cluster=cluster,
        global_batch=global_batch,
        is_batch_first=is_batch_first(job, ()),
        training=training,
        autocast=torch_name(job.autocast) if job.autocast else None,
        compiled=compiled,
        smallest=smallest,
        notes=tuple(search.notes),
    )


class _Search:
    """Tracing is what takes the time. So each trace serves all plans with its tensor size, batch and checkpoints."""

    def __init__(
        self, job: Job, gpu: Gpu, cluster: Parallel, global_batch: int, training: Training, compiled: bool
    ) -> None:
        self._job, self._gpu, self._cluster, self._compiled = job, gpu, cluster, compiled
        self._global_batch = global_batch
        self._fastest = inf  # ms
        self._overheads: list[float] = []  # of all layouts so far
        self.notes: dict[str, None] = {}
        self._most_stages = max(len(repeated_blocks(job.tree)), 1)
        can_choose = not training.checkpoint and self._most_stages > 1
        self._trainings = [training, *([replace(training, checkpoint=True)] if can_choose else [])]
        self._tensor_sizes = tensor_sizes(job, cluster.tensor_plan, cluster.gpus_per_node)
        if self._most_stages == 1:
            self.notes["The model has no repeated blocks, so neither a pipeline nor checkpointing was tried."] = None
        if self._tensor_sizes == [1]:
            self.notes["Tensor parallelism was not tried: the model has no plan for it that a node allows."] = None
        elif cluster.tensor_plan is None and cluster.gpus > 1:
            self.notes[_OWN_PLAN] = None
        if links_of(gpu).is_pcie and min(cluster.gpus, cluster.gpus_per_node) > 1:
            self.notes[_OVER_PCIE] = None
        if (given := batch_of(job).samples) is None:
            raise AnalysisError("the inputs show no batch, of which a global batch could be made")
        self._batches = divisors(global_batch)
        if not is_batch_first(job, ()):
            self._batches = [given] if global_batch % given == 0 else []
            self.notes[f"The batch is not the inputs' first dimension, so every plan has the given {given}."] = None
        elif any(x.dim() > 1 and not x.is_nested and len(x) != given for x in tensors_in((job.args, job.kwargs))):
            self.notes[f"Inputs whose first dimension is not {given} are the same for every micro-batch."] = None

    def check_divides(self) -> None:
        shares = ((tensor, self._global_batch // batch) for tensor in self._tensor_sizes for batch in self._batches)
        if not any(next(layouts(self._cluster, *share, self._most_stages), None) for share in shares):
            raise AnalysisError(
                f"a global batch of {self._global_batch:,} cannot be shared evenly among {self._cluster.gpus:,} GPUs "
                "in any way that the model allows; make it a multiple of their number"
            )

    def fitting(self) -> Iterator[Plan]:
        for tensor in self._tensor_sizes:
            # Where FSDP runs the model in another dtype, its plans need traces of their own.
            ways = layouts(self._cluster, tensor, self._global_batch, self._most_stages)
            for in_half, way in {gathers_in_half(self._job, way): way for way in ways}.items():
                with one_rank_of(self._job, way) as job:
                    for training in self._trainings:
                        yield from self._over_batches(job, tensor, in_half, training)

    def _over_batches(self, job: Job, tensor: int, in_half: bool, training: Training) -> Iterator[Plan]:
        """A batch is traced if it is the next step for a layout that may yet lead. The others share that trace."""
        steps: dict[tuple, list[Plan]] = defaultdict(list)
        too_large: set[tuple] = set()
        behind: set[tuple] = set()
        for batch in self._batches:
            possible = layouts(self._cluster, tensor, self._global_batch // batch, self._most_stages)
            ways = {_key(way): way for way in self._among(possible, in_half) if _key(way) not in too_large}
            if not (due := {key for key in ways.keys() - behind if self._is_next(batch, steps[key])}):
                continue
            with progress_stage(f"tensor {tensor}, batch {batch}{', checkpoints' if training.checkpoint else ''}"):
                if (trial := self._trial(job, batch, training)) is None:
                    continue
                plans = {key: found for key, way in ways.items() if (found := trial.plan(way))}
            yield from plans.values()
            too_large |= ways.keys() - plans.keys()
            self._fastest = min([self._fastest, *(found.ms for found in plans.values())])
            stepped = {key: found for key, found in plans.items() if key in due}
            overheads = {key: _overhead(steps[key][-1], found) for key, found in stepped.items() if steps[key]}
            self._overheads += overheads.values()
            # Before its first step, a layout is taken to have the largest overhead of the others, or the host's.
            guess = max(max(self._overheads, default=inf), trial.time.host_share)
            for key, found in stepped.items():
                steps[key].append(found)
                if not self._may_lead(found, overheads.get(key, guess)):
                    behind.add(key)

    def _is_next(self, batch: int, steps: list[Plan]) -> bool:
        """Whether it is enough of a step after a layout's others, and may fit if the peak grows as it has."""
        if steps and not _LEAST_STEP <= batch / steps[-1].micro_batch <= _WIDEST_STEP:
            return False
        if len(steps) < 2:
            return True
        smaller, larger = steps[-2:]
        per_sample = (larger.memory.peak - smaller.memory.peak) / (larger.micro_batch - smaller.micro_batch)
        return larger.memory.peak + per_sample * (batch - larger.micro_batch) <= self._gpu.memory

    def _among(self, ways: Iterable[Parallel], in_half: bool) -> list[Parallel]:
        """Those that a trace in that precision serves. ZeRO-1 has nothing to divide without an optimizer."""
        served = (way for way in ways if gathers_in_half(self._job, way) == in_half)
        return [way for way in served if way.shard != "optimizer" or self._trainings[0].optimizer]

    def _may_lead(self, found: Plan, overhead: float) -> bool:
        """Whether a larger batch is worth a trace. At the very best, one would take the time of one of these."""
        left = max(min(1 - overhead, 1 / (1 + _TO_BE_SAFE * max(overhead, 0))), 1 / found.training.accumulate)
        return overhead > _WORTH_A_TRACE and left * found.ms < self._fastest

    def smallest(self) -> Plan | None:
        """With checkpoints and the smallest batch, which take the least memory."""
        best: Plan | None = None
        for tensor in reversed(self._tensor_sizes):
            kinds = (replace(self._cluster, data=2, shard=shard, tensor=tensor) for shard in ("full", None))
            for in_half, kind in {gathers_in_half(self._job, kind): kind for kind in kinds}.items():
                with one_rank_of(self._job, kind) as job:
                    trials = (self._trial(job, batch, self._trainings[-1]) for batch in self._batches)
                    if (trial := next(filter(None, trials), None)) is None:
                        continue
                    ways = leanest_layouts(self._cluster, tensor, self._global_batch // trial.batch, trial.most_stages)
                    fewer = [way for way in self._among(ways, in_half) if not best or way.gpus < best.parallel.gpus]
                    best = trial.first_to_fit(fewer) or best
        return best

    def _trial(self, job: Job, batch: int, training: Training) -> _Trial | None:
        """None for a batch of 1 that a batch norm refuses."""
        args, kwargs = with_batch(job, batch)
        sized = replace(job, args=args, kwargs=kwargs, checkpointed=checkpointed(job, training))
        try:
            replica, notes = traced_replica(sized, self._gpu, self._compiled, by_block=self._cluster.gpus > 1)
        except ModelError as error:
            if batch == 1 and len(self._batches) > 1 and BATCH_OF_ONE.search(str(error)):
                return None
            raise
        self.notes.update(dict.fromkeys(notes))
        if (reason := why_no_pipeline(replica)) and self._most_stages > 1:
            self.notes[f"No pipeline was tried, since {reason}."] = None
        most_stages = 1 if reason else len(replica.called_blocks)  # some blocks may never be called
        return _Trial(sized, replica, batch, self._global_batch, training, most_stages)


def _key(way: Parallel) -> tuple:
    """What tells the layouts of one tensor size apart."""
    return way.pipeline, way.shard


def _overhead(smaller: Plan, larger: Plan) -> float:
    """The share of the larger's time that ever larger batches would save, if each micro-batch has a fixed cost."""
    return (smaller.ms / larger.ms - 1) * smaller.micro_batch / (larger.micro_batch - smaller.micro_batch)


class _Trial:
    """One traced replica, and the plans that can be made of it."""

    def __init__(
        self, job: Job, replica: Replica, batch: int, global_batch: int, training: Training, most_stages: int
    ) -> None:
        self._job = job
        self.batch, self.most_stages, self._global_batch, self._training = batch, most_stages, global_batch, training
        self._replica, self._memory, self.time = replica, RankMemory(replica), RankTime(replica)

    def plan(self, parallel: Parallel) -> Plan | None:
        """None if it does not fit."""
        with no_collection:
            if (memory := self._memory_if_fitting(parallel)) is None:
                return None
            training = self._training_for(parallel)
            ms, tokens = self.time.ms(training, parallel), self._replica.batch.tokens
            per_second = 1e3 * self._global_batch / ms
            return Plan(
                parallel=parallel,
                training=training,
                micro_batch=self.batch,
                memory=memory,
                ms=ms,
                samples_per_second=per_second,
                tokens_per_second=tokens and per_second * tokens / self.batch,
                mfu=self.time.mfu(training, parallel),
                extrapolated=self._is_extrapolated(training, parallel),
            )

    def _is_extrapolated(self, training: Training, parallel: Parallel) -> bool:
        """As the plan's estimate would say. The layout alone settles it for most, and that takes no work."""
        if any(why_engine(training, parallel)) or (time := self.time.of(training, parallel)).extrapolated:
            return True
        job, replica, graph = self._job, self._replica, self._replica.graph
        notes = [*notes_on_loop(job, graph, replica.gpu, training, replica.compiled)]
        notes += notes_on_time(job, graph, time, replica.cost_of)
        return any(why_unlike_measured(job, graph, notes))

    def first_to_fit(self, ways: list[Parallel]) -> Plan | None:
        """``ways`` are from the fewest GPUs up. If none with the most replicas or the most stages fits, none does."""
        hopeful = set()
        for shard in {way.shard for way in ways}:
            alike = [way for way in ways if way.shard == shard]
            ends = max(alike, key=lambda x: (x.data, x.pipeline)), max(alike, key=lambda x: (x.pipeline, x.data))
            if any(map(self._memory_if_fitting, ends)):
                hopeful.add(shard)
        return next(filter(None, (self.plan(way) for way in ways if way.shard in hopeful)), None)

    def _training_for(self, parallel: Parallel) -> Training:
        return replace(self._training, accumulate=self._global_batch // self.batch // parallel.data)

    def _memory_if_fitting(self, parallel: Parallel) -> RankBytes | None:
        if parallel.pipeline > self.most_stages:
            return None
        memory = RankBytes(*self._memory.figures(self._training_for(parallel), parallel))
        return memory if memory.reserved <= self._replica.gpu.memory else None
