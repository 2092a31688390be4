"""A traced pass, and the optimizer's step, as the tasks that the host gives the GPU in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from analyzer.graph import Kernel, Lifetimes, Node
from analyzer.predict.fusion import FUSED
from analyzer.predict.speed import host, optimizers
from analyzer.predict.speed.attention import FLEX
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.exchanges import COMMUNICATION, JOIN, Exchange, Exchanges
from analyzer.predict.speed.kernels import TRANSFER, UNKNOWN, demands_of, rough
from analyzer.predict.training import Training
from handles import Cost, Op
from handles.names import operator_key

# The host needs these kernels' results, or the sizes of their results, before it can go on.
_WAITED_FOR = frozenset(
    f"aten::{name}"
    for name in """item _local_scalar_dense is_nonzero equal allclose nonzero nonzero_numpy masked_select _unique2
    unique_dim unique_consecutive bincount""".split()
)


class Work(NamedTuple):
    """One kernel of the graph. Equal kernels share one."""

    demands: tuple[Demand, ...]
    issuing: float  # the host's time, in the units of host.py
    waits: bool = False  # the host does, until the GPU has caught up
    exchange: Exchange | None = None  # with other GPUs, in place of demands


class Task(NamedTuple):
    call: int
    operator: str
    phase: str
    work: Work
    overhead: float = 0.0  # the host's time around it, in the same units


def tasks_of(
    lifetimes: Lifetimes, chip: Chip, cost_of: Callable[[Op], Cost | None], *, compiled: bool = False
) -> list[Task]:
    """One call, or one micro-batch that finds no gradients there yet."""
    known: dict[tuple, Work] = {}
    tasks: list[Task] = []
    factor = host.WITH_AUTOGRAD if lifetimes.trained and not compiled else 1.0
    overhead, last_call = host.COMPILED_CALL if compiled else 0.0, -1
    exchanges = Exchanges(lifetimes.nodes)
    for node in lifetimes.nodes:
        if not compiled:
            overhead += host.MODULE_CALL * (node.call != last_call and node.phase != "backward")
            overhead += host.NO_LAUNCH * factor * (not node.kernels)
            last_call = node.call
        for operator, work in _works(node, chip, cost_of, known, exchanges):
            phase = COMMUNICATION if work.exchange else node.phase
            tasks.append(Task(node.call, operator, phase, work, overhead + (factor - 1) * work.issuing))
            overhead = 0.0
    if last := next((task for task in reversed(tasks) if task.work.exchange and task.work.exchange.is_behind), None):
        tasks.append(Task(0, last.operator, COMMUNICATION, Work((), 0.0, exchange=JOIN)))
    return tasks


def _works(
    node: Node, chip: Chip, cost_of: Callable[[Op], Cost | None], known: dict[tuple, Work], exchanges: Exchanges
) -> Iterator[tuple[str, Work]]:
    if not node.kernels and (exchange := exchanges.of(node.op)):  # an engine's own, which the tracer only notes
        yield exchange.collective.kind, _exchanging(exchange)
    works = []
    for kernel in node.kernels:
        if kernel.op.name in FLEX and kernel.op.name == node.op.name:  # only the node's Op has what the mask allows
            kernel = kernel._replace(op=node.op)
        tensors = (*kernel.inputs, *kernel.outputs)
        key = (kernel.op, len({x.storage for x in tensors}), *[(x.strides, x.device) for x in tensors])
        if key not in known and (exchange := exchanges.of(kernel.op)):
            known[key] = _exchanging(exchange)
        elif key not in known:
            known[key] = _work(kernel, demands_of(kernel, chip, cost_of))
        works.append(known[key])
    name = operator_key(node.op.name)
    if _stands_for_hidden_work(node, works) and (cost := cost_of(node.op)):
        yield name, plain_work(rough(node.op, cost, chip))
        yield from ((work.exchange.collective.kind, work) for work in works if work.exchange)
        return
    for kernel, work in zip(node.kernels, works):
        yield work.exchange.collective.kind if work.exchange else "fused" if kernel.op.name == FUSED else name, work


def _exchanging(exchange: Exchange) -> Work:
    return Work((), host.COLLECTIVE, exchange=exchange)


def _stands_for_hidden_work(node: Node, works: list[Work]) -> bool:
    """A module's handle answers for its whole call, which may hold kernels that are unknown or out of torch's sight."""
    families = {demand.family for work in works for demand in work.demands}
    return node.op.name.startswith("module::") and (not families or UNKNOWN in families)


def _work(kernel: Kernel, demands: list[Demand]) -> Work:
    reads_gpu = any(tensor.device != "cpu" for tensor in kernel.inputs)
    waits = (reads_gpu and kernel.op.name in _WAITED_FOR) or any(demand.family == TRANSFER for demand in demands)
    waits = waits and not kernel.op.args.get("non_blocking")
    return Work(tuple(demands), host.issuing(demands) + host.WAIT * waits, waits)


def plain_work(demand: Demand) -> Work:
    return Work((demand,), host.issuing([demand]))


def accumulating(lifetimes: Lifetimes, calls: Mapping[int, int]) -> list[Task]:
    """What a later micro-batch has more: each gradient is added to the one that is there.

    ``calls`` gives the call that made each storage.
    """
    sums = ((storage, Demand("element-wise", 3 * spec.nbytes, spec.numel)) for spec, storage, _ in lifetimes.stored)
    return [Task(calls.get(storage, 0), "add", "backward", plain_work(demand)) for storage, demand in sums]


def updating(lifetimes: Lifetimes, training: Training) -> list[Task]:
    """``optimizer.step()``, which belongs to the root."""
    if training.optimizer is None:
        return []
    demands = optimizers.step(training.optimizer, lifetimes.trained, master_weights=training.master_weights)
    return [Task(0, training.optimizer, "optimizer", plain_work(demand)) for demand in demands]
