"""The GPU's memory over a loop of inference or training, from the storages of one traced pass.

The loop moves the weights, buffers and inputs to the GPU, and runs two steps. The first makes the optimizer's state and
the workspaces; the second is like every later one.

    for _ in range(accumulate):                      # for inference, a step is model(*inputs)
        loss_of(model(*inputs)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Container, Hashable, Iterable
from functools import cached_property, lru_cache
from itertools import accumulate

from analyzer.analysis.memory import timeline_of
from analyzer.errors import AnalysisError
from analyzer.graph import Event, Graph, Lifetimes, Node
from analyzer.predict.allocator import Allocator
from analyzer.predict.gpu import Gpu
from analyzer.predict.optimizers import master_copies, plain_name, state_bytes, step_of
from analyzer.predict.records import HOLDERS, GpuMemory
from analyzer.predict.training import Training

# The operators that call cuBLAS, by themselves or through their pieces. Convolutions and fused attention do not.
_PRODUCT = re.compile(
    r"aten::_?((add|badd|int_|scaled_|scaled_add|grouped_|foreach_)?b?mm(_v2|_activation)?|(add)?mv|v?dot"
    r"|(linalg_)?matmul|(bi|tri)?linear|einsum|tensordot|inner|(lstm|gru|rnn_tanh|rnn_relu)_cell"
    r"|scaled_dot_product_attention_math|native_multi_head_attention|transformer_encoder_layer_fwd)_?"
)
# Later micro-batches have the second's peak and reuse its blocks. Those past the third are not replayed.
_MICRO_BATCHES_REPLAYED = 3
_MAIN_THREAD, _AUTOGRAD_THREAD = "main thread", "autograd thread"  # each names the block of its workspace
_Place = tuple[int, str]  # a call and a phase
_START: _Place = (0, "forward")
_OPTIMIZER: _Place = (0, "optimizer")


def loop_memory(graph: Graph, gpu: Gpu, training: Training | None) -> GpuMemory:
    """``graph`` is one pass as on CUDA, with its backward if there is ``training``.

    The peak and the timeline are those of the second step. The run fits if ``reserved`` is at most ``gpu.memory``.
    """
    lifetimes = graph.lifetimes
    _check(lifetimes, training)
    loop = _Loop(lifetimes, gpu, training)
    loop.step(first=True)
    settled = len(loop.changes)
    loop.step(first=False)

    levels = list(accumulate(loop.changes))
    rises = [(level, *place) for level, place in zip(levels[settled:], loop.places[settled:]) if place]
    timeline = timeline_of(graph, [(sum(loop.changes[:settled]), *_START), *rises])
    peak = max(timeline, key=lambda moment: moment.bytes)
    until_peak = levels.index(peak.bytes, max(settled - 1, 0)) + 1 if peak.bytes else 0
    return GpuMemory(
        params=lifetimes.params,
        buffers=lifetimes.buffers,
        inputs=lifetimes.inputs,
        outputs=lifetimes.outputs,
        saved=sum(lifetimes.saved.values()),
        gradients=lifetimes.gradients,
        optimizer=_optimizer_bytes(lifetimes, training),
        peak=peak.bytes,
        peak_module=graph.modules[peak.module].name,
        device="cuda",
        timeline=timeline,
        reserved=loop.allocator.most_reserved + gpu.context,
        context=gpu.context,
        peak_phase=peak.phase,
        at_peak=_by_holder(zip(loop.holders, loop.changes[:until_peak])),
    )


def least_memory(graph: Graph, training: Training | None) -> int:
    """What the loop needs however small its batch is: weights, buffers, gradients and the optimizer's state."""
    lifetimes = graph.lifetimes
    gradients = lifetimes.gradients if training else 0
    return lifetimes.params + lifetimes.buffers + gradients + _optimizer_bytes(lifetimes, training)


def workspace_bytes(capability: tuple[int, int]) -> int:
    """What torch allocates for cuBLAS in each thread that multiplies matrices. cuBLASLt uses the same memory."""
    return 32 * 2**20 if capability[0] >= 9 else 8 * 2**20 + 128 * 2**10


def _check(lifetimes: Lifetimes, training: Training | None) -> None:
    lacks_storages = lifetimes.params + lifetimes.buffers + lifetimes.inputs and not lifetimes.resident
    if lacks_storages or len(lifetimes.stored) != len(lifetimes.trained):
        raise AnalysisError("the GPU's memory can only be told from a graph that was traced as on CUDA")
    is_sparse = any(gradient.spec.stored is not None for gradient in lifetimes.stored)
    if is_sparse and training and training.optimizer and plain_name(training.optimizer) not in ("sgd", "sgd-momentum"):
        raise AnalysisError(
            f"{training.optimizer} cannot take a sparse gradient, such as that of an embedding with sparse=True; "
            "choose 'sgd', or make the gradient dense"
        )


def _optimizer_bytes(lifetimes: Lifetimes, training: Training | None) -> int:
    if training is None or training.optimizer is None:
        return 0
    return state_bytes(training.optimizer, lifetimes.trained, master_weights=training.master_weights)


def _by_holder(changes: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    held = dict.fromkeys(HOLDERS, 0)
    for holder, change in changes:
        held[holder] += change
    return tuple(sorted((item for item in held.items() if item[1]), key=lambda item: -item[1]))


@lru_cache(maxsize=1024)
def _is_product(name: str) -> bool:
    return _PRODUCT.fullmatch(name) is not None


class _Script:
    """Requests for the allocator, with the holder of each block and the place where it is taken."""

    def __init__(self) -> None:
        self.requests: list[tuple[Hashable, int]] = []
        self.holders: list[str] = []
        self.places: list[_Place | None] = []  # None where a block is freed

    def take(self, name: Hashable, nbytes: int, holder: str, place: _Place = _START) -> None:
        if nbytes:
            self.requests.append((name, nbytes))
            self.holders.append(holder)
            self.places.append(place)

    def free(self, name: Hashable, holder: str) -> None:
        self.requests.append((name, 0))
        self.holders.append(holder)
        self.places.append(None)

    def extend(self, other: _Script) -> None:
        self.requests += other.requests
        self.holders += other.holders
        self.places += other.places


class _Pass:
    """One call or micro-batch, and what becomes of the storages that outlive it. A storage's number names its block."""

    def __init__(self, lifetimes: Lifetimes, is_training: bool) -> None:
        self._lifetimes = lifetimes
        survivors: dict[int, Event] = {}
        for event in lifetimes.events:
            if event[0] > 0:
                survivors[event[1]] = event
            elif event[0] < 0:
                survivors.pop(event[1], None)
        # Several gradients can be views of one storage, which is needed until the last of them is stored.
        stored = sorted(lifetimes.stored, key=lambda gradient: gradient.stored_at)
        self.gradients = {storage: stored_at for _, storage, stored_at in stored if storage in survivors}
        self._replaced = _replaced_inputs(lifetimes)
        others = [event for storage, event in survivors.items() if storage not in self.gradients]
        if self._replaced:  # the old inputs come back for the next pass, in place of the new ones
            self._dropped = others
        else:
            self._dropped = _loss_among(others, lifetimes) if is_training else _outputs_among(others, lifetimes)
        self._kept = {event.storage for event in others} - {event.storage for event in self._dropped}

    def first(self, products: dict[str, int], workspace: int) -> _Script:
        """Each thread takes its workspace in its first product, once that node has its result."""
        nodes, events = self._lifetimes.nodes, self._lifetimes.events
        detours: dict[int, _Script] = defaultdict(_Script)
        for thread, product in products.items():
            made = (at + 1 for at, (nbytes, _, node) in enumerate(events) if nbytes > 0 and node <= product)
            detours[max(made, default=0)].take(thread, workspace, "workspace", nodes[product][1:3])
        return self._script(detours, kept=(), accumulates=False)

    @cached_property
    def later(self) -> _Script:
        return self._script({}, self._kept, accumulates=False)

    @cached_property
    def accumulating(self) -> _Script:
        """Each new gradient is added to the one that is there, and freed."""
        detours: dict[int, _Script] = defaultdict(_Script)
        for storage, stored_at in self.gradients.items():
            detours[stored_at].free(("to add", storage), "temporaries")
        return self._script(detours, self._kept, accumulates=True)

    def _script(self, detours: dict[int, _Script], kept: Container[int], accumulates: bool) -> _Script:
        """A detour comes before the event at its position. What the model ``kept`` from the last pass, it replaces."""
        script, nodes, events = _Script(), self._lifetimes.nodes, self._lifetimes.events
        alive = dict.fromkeys(self._replaced, "inputs")  # the holder of each
        for position, (nbytes, storage, node) in enumerate(events):
            if position in detours:
                script.extend(detours[position])
            if nbytes > 0:
                place = nodes[node][1:3] if node >= 0 else _START
                if storage not in self.gradients:
                    holder = alive[storage] = "temporaries" if place[1] == "backward" else "activations"
                    if storage in kept:
                        script.free(storage, holder)
                    script.take(storage, nbytes, holder, place)
                elif accumulates:
                    script.take(("to add", storage), nbytes, "temporaries", place)
                else:
                    script.take(storage, nbytes, "gradients", place)
            elif nbytes < 0 and storage in alive:
                script.free(storage if storage >= 0 else self._replaced[storage][0], alive.pop(storage))
        if len(events) in detours:
            script.extend(detours[len(events)])
        for event in self._dropped:
            script.free(event.storage, alive[event.storage])
        for name, nbytes in self._replaced.values():
            script.take(name, nbytes, "inputs")
        return script


def _replaced_inputs(lifetimes: Lifetimes) -> dict[int, tuple[Hashable, int]]:
    """The block and the size of each input that the model lets go, such as an entry of a cache that it extends."""
    blocks: dict[int, deque[Hashable]] = defaultdict(deque)
    for index, (holder, nbytes) in enumerate(lifetimes.resident):
        if holder == "inputs":
            blocks[nbytes].append(("resident", index))
    ends = ((storage, -nbytes) for nbytes, storage, _ in lifetimes.events if storage < 0 and nbytes < 0)
    return {storage: (blocks[nbytes].popleft(), nbytes) for storage, nbytes in ends if blocks[nbytes]}


def _loss_among(survivors: list[Event], lifetimes: Lifetimes) -> list[Event]:
    """The loss is the last thing that the forward pass makes."""
    return [event for event in survivors if event.node < 0 or lifetimes.nodes[event.node].phase == "forward"][-1:]


def _outputs_among(survivors: list[Event], lifetimes: Lifetimes) -> list[Event]:
    """Only the total size of the outputs is known, so they are taken to be the latest survivors that fit in it."""
    outputs, left = [], lifetimes.outputs
    for event in reversed(survivors):
        if event.nbytes <= left:
            outputs.append(event)
            left -= event.nbytes
    return outputs


def _first_products(nodes: list[Node]) -> dict[str, int]:
    """The first node that calls cuBLAS in each thread. Autograd has one for the backward pass, recomputing included."""
    products: dict[str, int] = {}
    for index, (op, _, phase, _, _, kernels) in enumerate(nodes):
        thread = _MAIN_THREAD if phase == "forward" else _AUTOGRAD_THREAD
        if thread not in products and (_is_product(op.name) or any(_is_product(k.op.name) for k in kernels)):
            products[thread] = index
    return products


class _Loop:
    """Runs steps on an allocator. For each request it lists the change in allocated bytes, the holder and the place."""

    def __init__(self, lifetimes: Lifetimes, gpu: Gpu, training: Training | None) -> None:
        self.allocator = Allocator(gpu.memory - gpu.context)
        self.changes: list[int] = []
        self.holders: list[str] = []
        self.places: list[_Place | None] = []
        self._lifetimes, self._training = lifetimes, training
        self._pass = _Pass(lifetimes, training is not None)
        self._products, self._workspace = _first_products(lifetimes.nodes), workspace_bytes(gpu.capability)
        script = _Script()
        for index, (holder, nbytes) in enumerate(lifetimes.resident):
            script.take(("resident", index), nbytes, holder)
        if training and training.master_weights:
            for index, master in master_copies(lifetimes.trained).items():
                script.take(("master", index), master.nbytes, "optimizer state")
        self._run(script)

    def step(self, *, first: bool) -> None:
        self._run(self._pass.first(self._products, self._workspace) if first else self._pass.later)
        for _ in range(1, min(self._training.accumulate, _MICRO_BATCHES_REPLAYED) if self._training else 1):
            segments = self.allocator.segments_taken
            self._run(self._pass.accumulating)
            if self.allocator.segments_taken == segments:  # the allocator is as it was, so the next would be the same
                break
        self._run(self._update(first))

    def _update(self, first: bool) -> _Script:
        """``optimizer.step()`` and ``zero_grad()``."""
        script, training, stored = _Script(), self._training, self._lifetimes.stored
        users = Counter(storage for _, storage, _ in stored if storage in self._pass.gradients)
        if training and training.optimizer:
            trained = self._lifetimes.trained
            step = step_of(training.optimizer, trained, first=first, master_weights=training.master_weights)
            needs_workspace = first and _MAIN_THREAD not in self._products
            for position, (tensor, nbytes, holder) in enumerate(step.changes):
                if needs_workspace and position == step.first_product:
                    script.take(_MAIN_THREAD, self._workspace, "workspace", _OPTIMIZER)
                if nbytes > 0:
                    script.take(("step", first, tensor), nbytes, holder, _OPTIMIZER)
                elif nbytes < 0 and tensor >= len(trained):
                    script.free(("step", first, tensor), holder)
                elif nbytes < 0 and (storage := stored[tensor].storage) in users:
                    users[storage] -= 1
                    if not users[storage]:
                        script.free(storage, holder)
        for storage in +users:
            script.free(storage, "gradients")
        return script

    def _run(self, script: _Script) -> None:
        self.changes += self.allocator.run(script.requests)
        self.holders += script.holders
        self.places += script.places
