"""``plan``: a model, a number of GPUs and a global batch to the ways of training that fit."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Any

import torch

from analyzer.batches import batch_of, is_batch_first, with_batch
from analyzer.errors import AnalysisError, ModelError
from analyzer.estimates import as_gpu
from analyzer.estimator import check_choices, checkpointed, job_for
from analyzer.plans import Plans
from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import Parallel, whole_number
from analyzer.predict.plans import Plan, RankBytes, layouts, leanest_layouts
from analyzer.predict.ranks.memory import RankMemory
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.ranks.timing import RankTime
from analyzer.predict.speed.chip import has_rates
from analyzer.predict.training import Training
from analyzer.progress import progress_stage
from analyzer.spreading import gathers_in_half, one_rank_of, traced_replica
from analyzer.tensor_parallel import tensor_sizes
from analyzer.trace import Job, guarded_interrupts, no_collection
from analyzer.trace.scopes.blocks import repeated_blocks
from analyzer.trace.tensors import torch_name
from analyzer.trace.torch_internals.clues import BATCH_OF_ONE
from handles.registry import Handle

MOST_SAMPLES = 2**32
_WORTH_DOUBLING, _TO_BE_SAFE = 0.02, 2  # the least share of the time to gain, and a factor on the gain that is expected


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
        training=training,
        autocast=job.autocast and torch_name(job.autocast),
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
        self._gains: list[float] = []  # of speed from doubling a batch, for each GPU that divides a layer
        self.notes: dict[str, None] = {}
        self._most_stages = max(len(repeated_blocks(job.tree)), 1)
        can_choose = not training.checkpoint and self._most_stages > 1
        self._trainings = [training, *([replace(training, checkpoint=True)] if can_choose else [])]
        self._tensor_sizes = tensor_sizes(job, cluster.tensor_plan, cluster.gpus_per_node)
        if self._most_stages == 1:
            self.notes["The model has no repeated blocks, so neither a pipeline nor checkpointing was tried."] = None
        if self._tensor_sizes == [1]:
            self.notes["Tensor parallelism was not tried: the model has no plan for it that a node allows."] = None
        if (given := batch_of(job).samples) is None:
            raise AnalysisError("the inputs show no batch, of which a global batch could be made")
        self._batches = [2**power for power in range(global_batch.bit_length()) if global_batch % 2**power == 0]
        if not is_batch_first(job, ()):
            self._batches = [given] if global_batch % given == 0 else []
            self.notes[f"The batch is not the inputs' first dimension, so every plan has the given {given}."] = None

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
        before: dict[tuple, float] = {}
        for batch in self._batches:
            possible = layouts(self._cluster, tensor, self._global_batch // batch, self._most_stages)
            if not (ways := [way for way in possible if gathers_in_half(self._job, way) == in_half]):
                return
            with progress_stage(f"tensor {tensor}, batch {batch}{', checkpoints' if training.checkpoint else ''}"):
                if (trial := self._trial(job, batch, training)) is None:
                    continue
                plans = list(filter(None, map(trial.plan, ways)))
            yield from plans
            times = {(found.parallel.pipeline, found.parallel.shard): found.ms for found in plans}
            self._fastest = min([self._fastest, *times.values()])
            gains = {layout: before[layout] / ms - 1 for layout, ms in times.items() if layout in before}
            self._gains += [gain / tensor for gain in gains.values()]
            # Before its first doubling, a layout is taken to gain as the others did, and more as its layers are cut.
            guess = tensor * max(self._gains, default=inf)
            if not any(self._may_lead(ms, gains.get(layout, guess)) for layout, ms in times.items()):
                return
            before = times

    def _may_lead(self, ms: float, gain: float) -> bool:
        """Whether a larger batch is worth a trace. All further doublings together gain about as much as the last."""
        return gain > _WORTH_DOUBLING and ms / (1 + _TO_BE_SAFE * gain) < self._fastest

    def smallest(self) -> Plan | None:
        """With checkpoints and the smallest batch, which take the least memory."""
        best: Plan | None = None
        for tensor in reversed(self._tensor_sizes):
            sharded = replace(self._cluster, data=min(self._global_batch, 2), shard="full", tensor=tensor)
            with one_rank_of(self._job, sharded) as job:
                trials = (self._trial(job, batch, self._trainings[-1]) for batch in self._batches)
                if (trial := next(filter(None, trials), None)) is not None:
                    ways = leanest_layouts(self._cluster, tensor, self._global_batch // trial.batch, self._most_stages)
                    ways = [way for way in ways if gathers_in_half(self._job, way) == bool(job.half_dtype)]
                    best = (
                        trial.first_to_fit([way for way in ways if not best or way.gpus < best.parallel.gpus]) or best
                    )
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
        return _Trial(replica, batch, self._global_batch, training)


class _Trial:
    """One traced replica, and the plans that can be made of it."""

    def __init__(self, replica: Replica, batch: int, global_batch: int, training: Training) -> None:
        self.batch, self._global_batch, self._training = batch, global_batch, training
        self._replica, self._memory, self._time = replica, RankMemory(replica), RankTime(replica)

    def plan(self, parallel: Parallel) -> Plan | None:
        """None if it does not fit."""
        with no_collection:
            if (memory := self._memory_if_fitting(parallel)) is None:
                return None
            training = self._training_for(parallel)
            ms, tokens = self._time.ms(training, parallel), self._replica.batch.tokens
            per_second = 1e3 * self._global_batch / ms
            return Plan(
                parallel=parallel,
                training=training,
                micro_batch=self.batch,
                memory=memory,
                ms=ms,
                samples_per_second=per_second,
                tokens_per_second=tokens and per_second * tokens / self.batch,
                mfu=self._time.mfu(training, parallel),
            )

    def first_to_fit(self, ways: list[Parallel]) -> Plan | None:
        """``ways`` are from the fewest GPUs up. If the last does not fit, none does."""
        if not ways or self._memory_if_fitting(ways[-1]) is None:
            return None
        return next(filter(None, map(self.plan, ways)))

    def _training_for(self, parallel: Parallel) -> Training:
        return replace(self._training, accumulate=self._global_batch // self.batch // parallel.data)

    def _memory_if_fitting(self, parallel: Parallel) -> RankBytes | None:
        if parallel.pipeline > max(len(self._replica.called_blocks), 1):  # some blocks are never called
            return None
        memory = RankBytes(*self._memory.figures(self._training_for(parallel), parallel))
        return memory if memory.reserved <= self._replica.gpu.memory else None
