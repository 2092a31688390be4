"""The loop's memory, from storages that are written out by hand, and against a real loop on the mock GPU."""

from dataclasses import replace
from itertools import pairwise

import pytest

from analyzer.errors import AnalysisError
from analyzer.graph import Call, Event, Gradient, Graph, Lifetimes, Module, Node
from analyzer.predict.allocator import Allocator
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import least_memory, loop_memory
from analyzer.predict.training import Training
from handles import Op, TensorSpec
from tests.mock_gpu import needs_mock_gpu, needs_modelled_torch, on_mock_gpu

KIB, MIB = 2**10, 2**20
CONTEXT = 300 * MIB
GPU = Gpu("test", 8192 * MIB, capability=(9, 0), context=CONTEXT)
LOSS = 512  # four bytes, in the smallest block


def graph_of(events, resident, *, stored=(), forward="aten::mul", backward="aten::mul", outputs=0):
    """Node 0 is module a's forward, 1 is b's, 2 is b's backward and 3 is a's."""
    sizes = [sum(n for holder, n in resident if holder == kind) for kind in ("parameters", "buffers", "inputs")]
    nodes = [Node(Op(forward), call) for call in (1, 2)] + [Node(Op(backward), call, "backward") for call in (2, 1)]
    trained = [gradient.spec for gradient in stored]
    lifetimes = Lifetimes("cuda", *sizes, sum(spec.nbytes for spec in trained), outputs, trained=trained, nodes=nodes)
    lifetimes.events, lifetimes.resident, lifetimes.stored = [Event(*e) for e in events], resident, list(stored)
    modules = [Module("", -1, "Net", ()), Module("a", 0, "A", ()), Module("b", 0, "B", ())]
    return Graph("dispatch", modules, [Call(0, -1), Call(1, 0), Call(2, 0)], nodes, lifetimes=lifetimes)


def two_layers(activation=20, dtype="float32", **names):
    """In KiB: weights of 64 and 32, a buffer of 1 and an input of 3. The activation's gradient has its size."""
    events = [
        (activation * KIB, 0, 0),
        (4, 1, 1),  # the loss
        (0, 2, 1),  # on the host
        (activation * KIB, 3, 2),
        (32 * KIB, 4, 2),
        (-activation * KIB, 0, 0),
        (64 * KIB, 6, 3),
        (-activation * KIB, 3, 2),
        (0, 2, 1),
    ]
    per_kib = KIB // TensorSpec((), dtype).nbytes
    stored = [Gradient(TensorSpec((64, per_kib), dtype), 6, 9), Gradient(TensorSpec((32, per_kib), dtype), 4, 6)]
    resident = [("parameters", 64 * KIB), ("parameters", 32 * KIB), ("buffers", KIB), ("inputs", 3 * KIB)]
    return graph_of(events, resident, stored=stored, **names)


RESIDENT = {"parameters": (64 + 32) * KIB, "buffers": KIB, "inputs": 3 * KIB}


@pytest.mark.parametrize(
    ("graph", "training", "place", "held"),
    [
        (
            two_layers(),
            Training(None),
            ("a", "backward"),
            {"activations": LOSS, "gradients": 96 * KIB, "temporaries": 20 * KIB},
        ),
        (
            two_layers(),
            Training("adamw"),
            ("", "optimizer"),
            {"gradients": 96 * KIB, "optimizer state": 2 * 96 * KIB, "temporaries": 96 * KIB},
        ),
        (
            two_layers(200),
            Training("adamw"),
            ("b", "backward"),
            {
                "activations": 200 * KIB + LOSS,
                "gradients": 32 * KIB,
                "optimizer state": 2 * 96 * KIB,
                "temporaries": 200 * KIB,
            },
        ),
        (  # b's new gradient is gone when a's is made
            two_layers(),
            Training("sgd", accumulate=2),
            ("a", "backward"),
            {"activations": LOSS, "gradients": 96 * KIB, "temporaries": (20 + 64) * KIB},
        ),
        (  # b's gradient is in both dtypes, and a's in float32 alone
            two_layers(dtype="bfloat16"),
            Training("sgd-momentum", master_weights=True),
            ("", "optimizer"),
            {"gradients": (2 * 64 + 32 + 2 * 32) * KIB, "optimizer state": 2 * 2 * 96 * KIB},
        ),
    ],
)
def test_what_holds_the_peak(graph, training, place, held):
    memory, held = loop_memory(graph, GPU, training), {**RESIDENT, **held}
    assert dict(memory.at_peak) == held
    assert [nbytes for _, nbytes in memory.at_peak] == sorted(held.values(), reverse=True)
    assert (memory.peak, memory.peak_module, memory.peak_phase) == (sum(held.values()), *place)
    assert memory.optimizer == held.get("optimizer state", 0)
    assert (memory.reserved, memory.context) == (2 * MIB + CONTEXT, CONTEXT)
    assert least_memory(graph, training) == (96 + 1 + 96) * KIB + memory.optimizer <= memory.peak


def test_the_timeline_is_of_a_step_that_has_the_optimizers_state():
    start = (96 + 1 + 3 + 2 * 96) * KIB
    assert [(m.bytes - start, m.module, m.phase) for m in loop_memory(two_layers(), GPU, Training()).timeline] == [
        (0, 0, "forward"),
        (20 * KIB, 1, "forward"),
        (20 * KIB + LOSS, 2, "forward"),
        (40 * KIB + LOSS, 2, "backward"),
        ((40 + 32) * KIB + LOSS, 2, "backward"),
        ((20 + 96) * KIB + LOSS, 1, "backward"),
        ((96 + 64) * KIB, 0, "optimizer"),
        ((96 + 96) * KIB, 0, "optimizer"),
    ]


def test_a_long_timeline_is_thinned_and_keeps_the_peak():
    sizes = [KIB * (1 + 7 * index % 11) for index in range(3000)]
    sizes[1234] = 50 * KIB
    events = [(sign * nbytes, index, 0) for index, nbytes in enumerate(sizes) for sign in (1, -1)]
    memory = loop_memory(graph_of(events, []), GPU, None)
    assert len(memory.timeline) <= 512
    assert memory.peak == max(moment.bytes for moment in memory.timeline) == 50 * KIB


@pytest.mark.parametrize(
    ("names", "optimizer", "threads"),
    [
        ({"forward": "aten::convolution", "backward": "aten::convolution_backward"}, "adamw", 0),
        ({"forward": "aten::upsample_bilinear2d"}, "adamw", 0),
        ({"forward": "aten::linear"}, "adamw", 1),
        ({"forward": "aten::addmm", "backward": "aten::mm"}, "adamw", 2),
        ({}, "adafactor", 1),  # it multiplies the rows' variances by the columns'
        ({"forward": "aten::bmm"}, "adafactor", 1),
    ],
)
@pytest.mark.parametrize(("capability", "workspace"), [((8, 6), 8 * MIB + 128 * KIB), ((9, 0), 32 * MIB)])
def test_each_thread_that_multiplies_has_a_workspace(names, optimizer, threads, capability, workspace):
    memory = loop_memory(two_layers(**names), Gpu("test", "8GiB", capability=capability), Training(optimizer))
    assert dict(memory.at_peak).get("workspace", 0) == threads * workspace


def test_gradients_that_share_a_storage_hold_it_until_the_last_is_stored():
    spec = TensorSpec((4 * KIB,), "float16")
    events = [(4, 0, 0), (16 * KIB, 1, 2), (5 * KIB, 2, 3), (-5 * KIB, 2, 3)]
    graph = graph_of(events, [("parameters", 8 * KIB)] * 2, stored=[Gradient(spec, 1, 4), Gradient(spec, 1, 2)])
    assert loop_memory(graph, GPU, Training("sgd", accumulate=2)).peak == (16 + 16 + 16 + 5) * KIB + LOSS
    assert loop_memory(graph, GPU, Training("sgd", master_weights=True)).peak == (16 + 32 + 16 + 32) * KIB


def test_inference_drops_the_output_and_holds_what_the_model_keeps():
    events = [(30 * KIB, 0, 0), (-30 * KIB, 0, 0), (7 * KIB, 2, 1), (11 * KIB, 3, 1)]  # a kept table, then the output
    graph = graph_of(events, [("parameters", 5 * KIB)], outputs=11 * KIB)
    memory = loop_memory(graph, GPU, None)
    assert (memory.peak, memory.peak_module, memory.optimizer) == ((5 + 7 + 30) * KIB, "a", 0)
    assert least_memory(graph, None) == 5 * KIB


def test_a_cache_that_is_replaced_is_freed_entry_by_entry():
    events = [(41 * KIB, 0, 0), (-40 * KIB, -1, -1), (41 * KIB, 2, 1), (-40 * KIB, -2, -1)]
    graph = graph_of(events, [("inputs", KIB), ("inputs", 40 * KIB), ("inputs", 40 * KIB)])
    assert dict(loop_memory(graph, GPU, None).at_peak) == {"activations": 2 * 41 * KIB, "inputs": (1 + 40) * KIB}


def test_a_model_that_allocates_nothing():
    assert loop_memory(graph_of([], [("parameters", 5 * KIB)]), GPU, None).at_peak == (("parameters", 5 * KIB),)
    empty = loop_memory(graph_of([], []), GPU, None)
    assert (empty.peak, empty.at_peak, empty.reserved) == (0, (), CONTEXT)


@pytest.mark.parametrize(("room", "reserved"), [(1000, 12 + 30 + 40), (60, 12 + 40), (50, 12 + 40)])
def test_a_full_gpu_gives_back_its_cache_and_a_misfit_tells_by_how_much(room, reserved):
    events = [(30 * MIB, 0, 0), (-30 * MIB, 0, 0), (40 * MIB, 2, 1), (-40 * MIB, 2, 1)]
    gpu = Gpu("test", room * MIB + CONTEXT, context=CONTEXT)
    memory = loop_memory(graph_of(events, [("parameters", 12 * MIB)]), gpu, None)
    assert (memory.peak, memory.reserved) == ((12 + 40) * MIB, reserved * MIB + CONTEXT)


def test_many_micro_batches_cost_no_more_than_three(monkeypatch):
    runs, run = [], Allocator.run
    monkeypatch.setattr(Allocator, "run", lambda self, requests: runs.append(requests) or run(self, requests))
    few, runs_for_few = loop_memory(two_layers(5000), GPU, Training(accumulate=3)), len(runs)
    assert loop_memory(two_layers(5000), GPU, Training(accumulate=512)) == few
    assert len(runs) == 2 * runs_for_few


@pytest.mark.parametrize("missing", ["resident", "stored"])
def test_a_graph_that_lists_no_storages_is_refused(missing):
    graph = two_layers()
    getattr(graph.lifetimes, missing).clear()
    with pytest.raises(AnalysisError, match="traced as on CUDA"):
        loop_memory(graph, GPU, Training())


def test_a_sparse_gradient_is_for_sgd_alone():
    graph = two_layers()
    stored = graph.lifetimes.stored
    stored[0] = stored[0]._replace(spec=replace(stored[0].spec, stored=100))
    assert loop_memory(graph, GPU, Training("sgd")).optimizer == 0
    with pytest.raises(AnalysisError, match="adamw cannot take a sparse gradient"):
        loop_memory(graph, GPU, Training())


# The real loop: a perceptron whose tensors fall in both pools, and in shared segments and their own.
WIDTHS, BATCH = (700, 3100, 1900, 90, 2500, 310), 1300
LOOPS = [Training(None), Training("sgd", accumulate=5), Training("adamw"), Training("adamw", accumulate=7)]


def perceptron():
    import torch

    weights = [torch.empty(shape, device="cuda", requires_grad=True) for shape in pairwise(WIDTHS)]
    return weights, torch.empty(BATCH, WIDTHS[0], device="cuda")


def micro_batch(weights, x, mark=lambda name: None):
    for weight in weights:
        x = x.tanh() @ weight
    x.register_hook(lambda _: mark("product"))
    loss = x.square().sum()
    del x
    mark("backward")
    loss.backward()
    mark("end")


def real_loop(training):
    import torch

    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    weights, x = perceptron()
    kinds = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}
    optimizer = kinds[training.optimizer or "sgd"](weights)
    for _ in range(2):
        before = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(training.accumulate):
            micro_batch(weights, x)
        if training.optimizer:
            optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(), max(before, torch.cuda.max_memory_reserved())


def recorded_graph():
    """One micro-batch's storages from the allocator's own history, with the workspaces taken before."""
    import torch

    def history():
        return [
            e for e in torch.cuda.memory._snapshot()["device_traces"][0] if e["action"] in ("alloc", "free_completed")
        ]

    def mark(name):
        marks[name] = len(history())

    micro_batch(*perceptron())
    (weights, x), marks = perceptron(), {}
    for index, weight in enumerate(weights):
        weight.register_post_accumulate_grad_hook(lambda _, index=index: mark(index))
    torch.cuda.memory._record_memory_history(context=None)
    micro_batch(weights, x, mark)
    events, nodes, made = [], [], {}
    for at, entry in enumerate(history()[: marks["end"]]):
        name = "aten::mm" if at in (1, marks["product"]) else "aten::other"
        nodes.append(Node(Op(name), 0, "forward" if at < marks["backward"] else "backward"))
        if entry["action"] == "alloc":
            made[entry["addr"]] = at
        storage = made[entry["addr"]]
        events.append((entry["size"] if storage == at else -entry["size"], storage, storage))
    stored = [Gradient(TensorSpec(tuple(w.shape)), made[w.grad.data_ptr()], marks[i]) for i, w in enumerate(weights)]
    graph = graph_of(events, [*(("parameters", w.nbytes) for w in weights), ("inputs", x.nbytes)], stored=stored)
    graph.lifetimes.nodes = nodes
    return graph


def run_on_the_mock():
    return [real_loop(training) for training in LOOPS], recorded_graph()


@needs_mock_gpu
@needs_modelled_torch
def test_the_peak_and_the_reserved_bytes_are_those_of_the_real_loop():
    real, graph = on_mock_gpu(run_on_the_mock, sm=80)
    memories = [loop_memory(graph, Gpu("mock", "80GiB", capability=8.0), training) for training in LOOPS]
    assert [(memory.peak, memory.reserved - memory.context) for memory in memories] == real
