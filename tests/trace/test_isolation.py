"""After any analysis, the model, its inputs and the process are as before."""

import contextlib
import copy
import gc
import random
import threading
import types
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn, rand

from analyzer import AnalysisError, analyze
from tests.nets import Net, dense, matrix

WAYS = {
    "stand-ins": {"tracer": "dispatch"},
    "real": {"tracer": "dispatch"},
    "jit": {"tracer": "jit"},
    "fx": {"tracer": "fx"},
    "training": {"backward": True},
    "real training": {"backward": True},
}


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self, way, ending):
        super().__init__()
        self.way, self.ending = way, ending
        self.layer, self.norm, self.drop = nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout()
        self.codebook = nn.Parameter(rand(3), requires_grad=False)
        self.register_buffer("steps", torch.zeros(()))
        self.history, self.state = [], types.SimpleNamespace(calls=0)

    def forward(self, x, log):
        x.mul_(2)
        log["seen"][0] += 1
        self.steps += 1
        self.codebook.add_(1)
        draw = random.random() + numpy.random.rand()
        self.state.calls += 1
        self.layer.register_forward_hook(lambda *_: None)
        self.layer.eval()
        if self.way != "fx":  # older releases of torch.export refuse both
            self.flag = True
            self.history.append(draw)
        y = self.drop(self.norm(self.layer(x)))
        if self.way.startswith("real"):
            y.sum().item()
        if self.ending == "caught":
            with contextlib.suppress(ValueError):
                self.norm(x[0])
        elif self.ending != "success":
            raise self.ending
        return y


def snapshot(model, x, log):
    modules = [
        (module.training, len(module._forward_hooks), len(module._forward_pre_hooks), sorted(vars(module)))
        for module in model.modules()
    ]
    tensors = [(t.tolist(), t._version, t.grad, t.requires_grad) for t in (*model.parameters(), *model.buffers(), x)]
    draws = (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist())
    process = (
        torch.is_grad_enabled(),
        gc.isenabled(),
        torch._C._get_tracing_state(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch.backends.mha.get_fastpath_enabled(),
        warnings.showwarning,
    )
    return modules, tensors, draws, process, copy.deepcopy((log, model.history, model.state))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ending", ["success", "caught", ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("way", WAYS)
def test_nothing_changes(way, ending):
    model, x, log = Restless(way, ending), rand(4, 6), {"seen": [0]}
    before = snapshot(model, x, log)
    expected = {ZeroDivisionError: AnalysisError, KeyboardInterrupt: KeyboardInterrupt}.get(ending)
    if (way, ending) == ("fx", "caught"):  # torch.export loses its place
        expected = AnalysisError
    with pytest.raises(expected) if expected else contextlib.nullcontext():
        assert analyze(model, (x, log), **WAYS[way]).total(phase="forward") == 4 * 6 * 5
    assert snapshot(model, x, log) == before


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.w.data.mul_(2),
        lambda m: m.w.data[0].fill_(2),
        lambda m: m.w.data.__setitem__(0, 1.0),
        lambda m: torch.mul(m.w.data, 2, out=m.w.data),
        lambda m: nn.init.zeros_(m.w),
        lambda m: setattr(m.w, "data", m.w.data * 2),
        lambda m: torch.ops.aten.add_(m.w.data, 1),
        lambda m: nn.functional.embedding(torch.arange(3), m.w, max_norm=0.1),
        lambda m: nn.functional.batch_norm(rand(4, 5), m.w.data[0], m.w.data[1], training=True),
    ],
)
def test_a_real_run_does_not_write_the_weights(write, tracer):
    model = Net(lambda m, x: ((x @ m.w).sum().item(), write(m)), w=matrix(6, 5))
    before = model.w.tolist()
    assert analyze(model, rand(4, 6), tracer=tracer).macs == 4 * 6 * 5
    assert model.w.tolist() == before


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_lazy_layer_stays_lazy(tracer):
    model = nn.Sequential(nn.LazyLinear(5))
    assert analyze(model, rand(4, 6), tracer=tracer).params == 6 * 5 + 5
    assert model[0].has_uninitialized_params()
    assert model(rand(2, 9)).shape == (2, 5)


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_cache_passed_in_does_not_grow(tracer):
    transformers = pytest.importorskip("transformers")
    if tracer == "jit" and transformers.__version__.startswith("4."):
        pytest.skip("this transformers makes its masks with vmap, which jit cannot trace")
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20)).eval()
    with torch.no_grad():
        cache = model(torch.ones(1, 5, dtype=torch.long)).past_key_values
    step = {"input_ids": torch.ones(1, 1, dtype=torch.long), "past_key_values": cache}
    counts = [analyze(model, kwargs=step, tracer=tracer).macs for _ in range(2)]
    assert counts == [12 * 8 * 8 + 2 * (5 + 1) * 8] * 2
    assert cache.get_seq_length() == 5


@pytest.mark.parametrize("way", ["stand-ins", "real", "jit", "training"])
def test_another_thread_runs_the_model_meanwhile(way):
    inside, done, main = threading.Event(), threading.Event(), threading.current_thread()

    def body(m, x):
        y = m.first(x)
        if threading.current_thread() is main:
            if way == "real":
                y.sum().item()
            inside.set()
            assert done.wait(60)
        return m.second(y)

    model, x, results = Net(body, first=dense(6, 5), second=dense(5, 3)), rand(4, 6), []

    def other():
        try:
            inside.wait(60)
            results.extend([model(x), analyze(model, rand(2, 6), **WAYS[way]).total(phase="forward")])
        finally:
            done.set()

    thread = threading.Thread(target=other)
    thread.start()
    report = analyze(model, x, **WAYS[way])
    thread.join()
    assert report.by_module(phase="forward") == {"": 4 * 45, "first": 4 * 6 * 5, "second": 4 * 5 * 3}
    assert torch.equal(results[0], model.second(model.first(x)))
    assert results[0].requires_grad
    assert results[1] == 2 * 45


def test_two_threads_export_at_once():
    model, counts = nn.Sequential(dense(6, 5), dense(5, 3)), {}

    def count(rows):
        counts[rows] = analyze(model, rand(rows, 6), tracer="fx").macs

    threads = [threading.Thread(target=count, args=(rows,)) for rows in (2, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts == {2: 2 * 45, 4: 4 * 45}


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_work_in_a_thread_of_the_models_own_is_not_lost_silently(tracer):
    def body(m, x):
        thread = threading.Thread(target=quietly, args=(m.layer, x))
        thread.start()
        thread.join()

    def quietly(layer, x):
        with contextlib.suppress(AnalysisError):
            layer(x)

    with pytest.raises(AnalysisError, match=r"module 'layer' \(Linear\) in another thread"):
        analyze(Net(body, layer=dense(6, 5)), rand(4, 6), tracer=tracer)


def test_compiled_code_still_compiles_afterwards():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    double = torch.compile(lambda x: x * 2, backend=backend)
    model = Net(lambda m, x: double(m.inner(x)), inner=torch.compile(Net(lambda m, x: x @ x.T), backend=backend))
    assert analyze(model, rand(4, 6)).macs == 4 * 6 * 4
    assert graphs == []
    model(rand(4, 6))
    assert len(graphs) == 2


@pytest.mark.parametrize("way", WAYS)
def test_a_report_keeps_nothing_alive(way):
    model, x = Restless(way, "success"), rand(4, 6)
    references = [weakref.ref(thing) for thing in (model, model.layer.weight, x)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = analyze(model, (x, {"seen": [0]}), **WAYS[way])
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert report.params == 35 + 10 + 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
@pytest.mark.parametrize("way", ["stand-ins", "jit", "training"])
def test_the_callers_modes_do_not_matter(way, mode):
    model, x = nn.Sequential(dense(6, 5), nn.ReLU()), rand(4, 6)
    with mode():
        inside = analyze(model, x, **WAYS[way])
    assert inside == analyze(model, x, **WAYS[way])


def test_sentinel_keeps_its_identity():
    model = Net(lambda m, x: m.layer(x) if m.mode is FAST else x, layer=dense(6, 5), mode=FAST)
    assert analyze(model, rand(4, 6)).macs == 4 * 6 * 5


class Mode:
    pass


FAST = Mode()
