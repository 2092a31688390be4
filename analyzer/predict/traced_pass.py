"""One traced pass as requests for the allocator: the first time, a later time, and adding to gradients."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Container, Hashable
from functools import cached_property, lru_cache

from analyzer.graph import Event, Lifetimes, Node
from analyzer.predict.gpu import Gpu

# The operators that call cuBLAS, by themselves or through their pieces. Convolutions and fused attention do not.
_PRODUCT = re.compile(
    r"aten::_?((add|badd|int_|scaled_|scaled_add|grouped_|foreach_)?b?mm(_v2|_activation)?|(add)?mv|v?dot"
    r"|(linalg_)?matmul|(bi|tri)?linear|einsum|tensordot|inner|(lstm|gru|rnn_tanh|rnn_relu)_cell"
    r"|scaled_dot_product_attention_math|native_multi_head_attention|transformer_encoder_layer_fwd)_?"
    r"|bitsandbytes::(gemm_4bit|int8_\w*(matmul|mm))"
)
MAIN_THREAD, _AUTOGRAD_THREAD = "main thread", "autograd thread"  # each names the block of its workspace
Place = tuple[int, str]  # a call and a phase
START: Place = (0, "forward")


def workspace_bytes(capability: tuple[int, int]) -> int:
    """What torch allocates for cuBLAS in each thread that multiplies matrices. cuBLASLt uses the same memory."""
    return 32 * 2**20 if capability[0] >= 9 else 8 * 2**20 + 128 * 2**10


@lru_cache(maxsize=1024)
def _is_product(name: str) -> bool:
    return _PRODUCT.fullmatch(name) is not None


class Script:
    """Requests for the allocator, with the holder of each block and the place where it is taken."""

    def __init__(self) -> None:
        self.requests: list[tuple[Hashable, int]] = []
        self.holders: list[str] = []
        self.places: list[Place | None] = []  # None where a block is freed

    def take(self, name: Hashable, nbytes: int, holder: str, place: Place = START) -> None:
        if nbytes:
            self.requests.append((name, nbytes))
            self.holders.append(holder)
            self.places.append(place)

    def free(self, name: Hashable, holder: str) -> None:
        self.requests.append((name, 0))
        self.holders.append(holder)
        self.places.append(None)

    def extend(self, other: Script) -> None:
        self.requests += other.requests
        self.holders += other.holders
        self.places += other.places


class TracedPass:
    """One call or micro-batch, and what becomes of the storages that outlive it. A storage's number names its block."""

    def __init__(self, lifetimes: Lifetimes, gpu: Gpu, is_training: bool) -> None:
        self.lifetimes = lifetimes
        self.products, self.workspace = _first_products(lifetimes.nodes), workspace_bytes(gpu.capability)
        survivors: dict[int, Event] = {}
        for event in lifetimes.events:
            if event[0] > 0:
                survivors[event[1]] = event
            elif event[0] < 0:
                survivors.pop(event[1], None)
        # Several gradients can be views of one storage, which is needed until the last of them is stored.
        stored = sorted(lifetimes.stored, key=lambda gradient: gradient.stored_at)
        self.gradients = {storage: stored_at for _, storage, stored_at in stored if storage in survivors}
        self.replaced = _replaced_inputs(lifetimes)
        others = [event for storage, event in survivors.items() if storage not in self.gradients]
        if self.replaced:  # the old inputs come back for the next pass, in place of the new ones
            self._dropped = others
        else:
            self._dropped = _loss_among(others, lifetimes) if is_training else _outputs_among(others, lifetimes)
        self._events = _in_place(lifetimes, survivors)
        # What the model holds on to until its next call.
        self.kept = {event.storage for event in others} - {event.storage for event in self._dropped}

    @cached_property
    def first(self) -> Script:
        """Each thread takes its workspace in its first product, once that node has its result."""
        nodes, events = self.lifetimes.nodes, self.lifetimes.events
        detours: dict[int, Script] = defaultdict(Script)
        for thread, product in self.products.items():
            made = (at + 1 for at, (nbytes, _, node) in enumerate(events) if nbytes > 0 and node <= product)
            detours[max(made, default=0)].take(thread, self.workspace, "workspace", nodes[product][1:3])
        return self._script(detours, kept=(), accumulates=False)

    @cached_property
    def later(self) -> Script:
        return self._script({}, self.kept, accumulates=False)

    @cached_property
    def accumulating(self) -> Script:
        """Each new gradient is added to the one that is there, and freed."""
        detours: dict[int, Script] = defaultdict(Script)
        for storage, stored_at in self.gradients.items():
            detours[stored_at].free(("to add", storage), "temporaries")
        return self._script(detours, self.kept, accumulates=True)

    def _script(self, detours: dict[int, Script], kept: Container[int], accumulates: bool) -> Script:
        """A detour comes before the event at its position. What the model ``kept`` from the last pass, it replaces."""
        script, nodes, events = Script(), self.lifetimes.nodes, self._events
        alive = dict.fromkeys(self.replaced, "inputs")  # the holder of each
        for position, (nbytes, storage, node) in enumerate(events):
            if position in detours:
                script.extend(detours[position])
            if nbytes > 0:
                place = nodes[node][1:3] if node >= 0 else START
                if storage not in self.gradients:
                    holder = alive[storage] = "temporaries" if place[1] == "backward" else "activations"
                    if storage in kept:  # the old one goes only once the new one is there
                        script.take(("next", storage), nbytes, holder, place)
                        script.free(storage, holder)
                        script.free(("next", storage), holder)
                    script.take(storage, nbytes, holder, place)
                elif accumulates:
                    script.take(("to add", storage), nbytes, "temporaries", place)
                else:
                    script.take(storage, nbytes, "gradients", place)
            elif nbytes < 0 and storage in alive:
                script.free(storage if storage >= 0 else self.replaced[storage][0], alive.pop(storage))
        if len(events) in detours:
            script.extend(detours[len(events)])
        for event in self._dropped:
            script.free(event.storage, alive[event.storage])
        for name, nbytes in self.replaced.values():
            script.take(name, nbytes, "inputs")
        return script


def _in_place(lifetimes: Lifetimes, survivors: Container[int]) -> list[Event]:
    """The events, at the same positions, with a temporary that is written over another kept in that one's block."""
    pairs = {new: old for new, old in lifetimes.overwrites.items() if new not in survivors and old >= 0}
    blocks: dict[int, int] = {}
    for new, old in sorted(pairs.items()):
        blocks[new] = blocks.get(old, old)
    overwritten, events = set(pairs.values()), list(lifetimes.events)
    for position, (nbytes, storage, node) in enumerate(events) if pairs else ():
        if storage in (blocks if nbytes > 0 else overwritten):
            events[position] = Event(0, storage, node)
        elif storage in blocks:
            events[position] = Event(nbytes, blocks[storage], node)
    return events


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
    """The first node that calls cuBLAS in each thread."""
    products: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if (thread := thread_of(node.phase)) not in products and calls_cublas(node):
            products[thread] = index
    return products


def thread_of(phase: str) -> str:
    """Autograd has one for the backward pass, recomputing included."""
    return _AUTOGRAD_THREAD if phase in ("backward", "recompute") else MAIN_THREAD


def calls_cublas(node: Node) -> bool:
    return _is_product(node.op.name) or any(_is_product(kernel.op.name) for kernel in node.kernels)
