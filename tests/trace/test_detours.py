"""Whatever route forward takes to the user's own objects, they are whole afterwards, however the model is run."""

import array
import collections
import contextlib
import ctypes
import functools
import io
import itertools
import tempfile
import threading
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn, rand

from analyzer import AnalysisError, FlopAnalyzer, analyze, dump_activations, profile
from tests.nets import Net, dense, torchscript

pytestmark = pytest.mark.filterwarnings("ignore")
X = rand(4, 6)
MACS = 4 * 6 * 5


def dump(model, x):
    with tempfile.TemporaryDirectory() as folder:
        (entry,) = dump_activations(model, x, folder)["entries"]
    return entry["shape"][0] * 6 * entry["shape"][1]


def with_values(model, x):
    """A hook that asks for a value makes the dispatch tracer run for real."""
    return analyze(Net(lambda m, x: m.inner(x).sum().item(), inner=model), x).macs


# Each runs the model, and gives its MACs.
RUNS = {
    "stand-ins": lambda model, x: analyze(model, x).macs,
    "real": with_values,
    "training": lambda model, x: analyze(model, x, backward=True).total(phase="forward"),
    "jit": lambda model, x: FlopAnalyzer(model, x, tracer="jit", convention="macs").total(),
    "fx": lambda model, x: analyze(model, x, tracer="fx").macs,
    "profile": lambda model, x: profile(model, x, repeats=1, warmup=0, peak_flops=1, bandwidth=1).report.macs,
    "dump": dump,
}


@pytest.fixture(params=RUNS)
def run(request):
    def checked(model, x=X):
        try:
            assert RUNS[request.param](model, x) == MACS
        except AnalysisError as error:  # export takes much less than the others do
            if request.param != "fx" or "torch.export cannot capture" not in str(error):
                raise

    return checked


@pytest.fixture(params=["alone", "beside an idle thread"])
def company(request):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    if request.param != "alone":
        thread.start()
    yield
    done.set()
    if thread.is_alive():
        thread.join()


def zero_at(address):
    if address:  # in an export on torch 2.6, a tensor's address is 0
        ctypes.memset(address, 0, 4)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.numpy().fill(0),
        lambda weight: weight.detach()[1].numpy().fill(0),
        lambda weight: numpy.asarray(weight.detach()).fill(0),
        lambda weight: (
            numpy.from_dlpack(weight.detach()).__array_interface__["data"][1]
            or zero_at(numpy.from_dlpack(weight.detach()).ctypes.data)
        ),
        lambda weight: zero_at(weight.data_ptr()),
        lambda weight: zero_at(weight.untyped_storage().data_ptr()),
        lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.data)).zero_(),
        lambda weight: torch.batch_norm(X, None, None, weight.data[0], weight.data[1], True, 0.1, 1e-5, False),
    ],
    ids=["numpy", "view", "asarray", "dlpack", "address", "storage", "capsule", "statistics"],
)
def test_a_write_outside_torch_does_not_reach_the_weights(run, write):
    model = Net(lambda m, x: (write(m.layer.weight), m.layer(x))[1], layer=dense(6, 5))
    before = model.layer.weight.tolist()
    run(model)
    assert model.layer.weight.tolist() == before


def _clip(weight: torch.Tensor) -> torch.Tensor:
    return weight.clamp_(0, 0)


@pytest.mark.parametrize("how", RUNS)
def test_a_write_by_a_torchscript_function_does_not_reach_the_weights(how):
    clip = torchscript("script")(_clip)
    model = Net(lambda m, x: (clip(m.layer.weight.data), m.layer(x))[1], layer=dense(6, 5))
    before = model.layer.weight.tolist()
    with contextlib.suppress(AnalysisError) if how in ("jit", "fx") else contextlib.nullcontext():
        assert RUNS[how](model, X) == MACS
    assert model.layer.weight.tolist() == before


def test_what_a_class_remembers_is_kept(run):
    class Remembers(nn.Sequential):
        is_set_up = False

        @functools.cache  # noqa: B019
        def noise(self):
            return rand(4, 6)

        def forward(self, x):
            if not Remembers.is_set_up:
                set_ups.append(None)
                Remembers.is_set_up = True
            return super().forward(x + self.noise())

    model, set_ups = Remembers(dense(6, 5)), []
    noise = model.noise()
    run(model)
    assert (len(set_ups), model.noise() is noise) == (1, True)


class Neuron(nn.Module):
    """Keeps a list of its instances, as the neurons of snntorch do."""

    everyone = []
    weakly = weakref.WeakSet()

    def __init__(self, change):
        super().__init__()
        self.change, self.layer = change, dense(6, 5)
        self.register_buffer("state", torch.ones(3))
        self.steps, self.history, self.table, self.plain = 0, [1], numpy.ones(2), torch.ones(2)
        Neuron.everyone.append(self)
        Neuron.weakly.add(self)

    def forward(self, x):
        for neuron in Neuron.everyone:
            self.change(neuron)
        return self.layer(x)


def state_of(neuron):
    weight = neuron.layer.weight
    tensors = [(type(t), id(t), t.tolist()) for t in (*neuron.parameters(), *neuron.buffers(), neuron.plain)]
    modules = [(type(m), list(vars(m)), m.training, list(m._modules), len(m._forward_hooks)) for m in neuron.modules()]
    flags = (weight.requires_grad, weight.grad, weight._backward_hooks, dict(vars(weight)))
    return tensors, modules, flags, neuron.steps, neuron.history[:], neuron.table.tolist()


CHANGES = {
    "new buffer": lambda n: setattr(n, "state", torch.zeros_like(n.state)),
    "buffer in place": lambda n: n.state.zero_(),
    "plain tensor in place": lambda n: n.plain.add_(1),
    "weight in place": lambda n: n.layer.weight.data.mul_(2),
    "weight through numpy": lambda n: n.layer.weight.data.numpy().fill(0),
    "weight's data": lambda n: setattr(n.layer.weight, "data", n.layer.weight.data * 2),
    "new parameter": lambda n: setattr(n, "extra", nn.Parameter(torch.ones(2))),
    "gradient": lambda n: setattr(n.layer.weight, "grad", torch.ones(5, 6)),
    "frozen": lambda n: n.layer.weight.requires_grad_(False).requires_grad_(torch.is_grad_enabled()),
    "weight's attribute": lambda n: setattr(n.layer.weight, "seen", True),
    "number": lambda n: setattr(n, "steps", n.steps + 1),
    "deleted attribute": lambda n: vars(n).pop("steps", None),
    "list": lambda n: n.history.append(2),
    "array": lambda n: n.table.fill(0),
    "mode": lambda n: n.eval(),
    "hook": lambda n: n.layer.register_forward_hook(lambda *_: None),
    "class": lambda n: setattr(n.layer, "__class__", nn.modules.linear.NonDynamicallyQuantizableLinear),
    "child": lambda n: n.add_module("late", nn.ReLU()),
}


@pytest.fixture(autouse=True)
def no_neurons():
    Neuron.everyone.clear()


@pytest.mark.parametrize("change", CHANGES)
def test_originals_reached_through_a_class_level_list(run, change):
    model = Neuron(CHANGES[change])
    before = state_of(model)
    run(model)
    assert state_of(model) == before


def test_other_instances_in_the_list(run, company):
    def change(neuron):
        neuron.state = neuron.state + 1
        neuron.plain.add_(1)

    bystander, model = Neuron(change), Neuron(change)
    before = state_of(bystander), state_of(model)
    run(model)
    assert (state_of(bystander), state_of(model)) == before


OUTSIDE = {}


class Roundabout(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.route, self.layer, self.steps = route, dense(6, 5), 0
        self.register_buffer("state", torch.ones(3))
        self.cached = functools.lru_cache(self.count)

    def count(self):
        self.steps += 1
        self.state = self.state + 1
        return self.layer.weight * 2

    def forward(self, x):
        self.route(self)
        return self.layer(x)


@pytest.mark.parametrize(
    "route",
    [lambda _: OUTSIDE["model"].count(), lambda _: OUTSIDE["weak"]().count(), lambda m: m.cached()],
    ids=["global", "weak reference", "cached method"],
)
def test_other_routes(run, route, company):
    model = OUTSIDE["model"] = Roundabout(route)
    OUTSIDE["weak"] = weakref.ref(model)
    run(model)
    assert (model.steps, type(model.state), model.state.tolist()) == (0, torch.Tensor, [1, 1, 1])
    assert model.cached().grad_fn is not None


def test_a_lazy_original_stays_lazy():
    model = OUTSIDE["model"] = Net(lambda m, x: OUTSIDE["model"].layer(x), layer=nn.LazyLinear(5))
    analyze(model, X)
    assert model(rand(2, 9)).shape == (2, 5)


def test_what_another_thread_does_to_the_model_is_kept():
    inside, done = threading.Event(), threading.Event()

    def body(m, x):
        m.steps += 1
        if threading.current_thread() is threading.main_thread():
            inside.set()
            done.wait(60)  # no assert, or the search for what this code can reach would go through all of pytest
        return m.layer(x)

    def train(model):
        inside.wait(60)
        model.eval()(X)
        model.layer.weight.data.fill_(7)
        done.set()

    model = Net(body, layer=dense(6, 5), steps=0)
    thread = threading.Thread(target=train, args=(model,))
    thread.start()
    analyze(model, X)
    assert done.is_set()
    thread.join()
    assert (model.steps, model.training, model.layer.weight.unique().tolist()) == (1, False, [7])


class Recent(collections.deque):
    pass


class Seen(set):
    pass


def in_this_thread():
    local = threading.local()
    local.steps = 0
    return local


# How to make the attribute, use it, and read it.
STATEFUL = {
    "count": (itertools.count, next, next),
    "cycle": (lambda: itertools.cycle([3, 1, 2]), next, next),
    "chain of iterators": (lambda: enumerate(map(abs, [3, 1, 2] * 9)), next, next),
    "array": (lambda: array.array("i"), lambda a: a.append(1), len),
    "text": (io.StringIO, lambda s: s.write("x"), lambda s: s.getvalue()),
    "deque of its own": (lambda: Recent([1], 2), lambda d: d.append(d.maxlen), list),
    "set of its own": (Seen, lambda s: s.add(1), len),
    "thread's own": (in_this_thread, lambda t: setattr(t, "steps", 1), lambda t: t.steps),
    "weak table": (weakref.WeakValueDictionary, lambda t: t.update(key=X), len),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_stateful_attributes(run, kind):
    make, use, read = STATEFUL[kind]
    model = Net(lambda m, x: (use(m.held), m.layer(x))[1], layer=dense(6, 5), held=make())
    run(model)
    assert read(model.held) == read(make())


def test_a_generator_that_the_model_holds_is_not_used_up():
    steps = (step for step in range(9))
    assert analyze(Net(lambda m, x: m.layer(x), layer=dense(6, 5), steps=steps), X).macs == MACS
    with pytest.raises(AnalysisError, match="generator that it holds"):
        analyze(Net(lambda m, x: next(m.steps), steps=steps), X)
    assert next(steps) == 0


def settings():
    backends = torch.backends
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_grad_enabled(),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "mps")],
        (backends.cudnn.benchmark, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, backends.mkldnn.enabled),
        (backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled()),
        list(warnings.filters),
        torch.initial_seed(),
    )


def test_settings_of_the_process(run):
    def body(m, x):
        y = m.layer(x)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("cpu")
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.use_deterministic_algorithms(True)
        torch.autograd.set_detect_anomaly(True, check_nan=False)
        torch.set_autocast_enabled("mps", True)
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.mkldnn.enabled = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.mha.set_fastpath_enabled(False)
        warnings.simplefilter("ignore", BytesWarning)
        torch.manual_seed(1234)
        return y

    before = settings()
    run(Net(body, layer=dense(6, 5)))
    assert settings() == before


def test_the_generator_of_mps(run, monkeypatch):
    """There is no such device here, so its generator is a number."""
    state = [0]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: state[0])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda value: state.__setitem__(0, value))
    run(Net(lambda m, x: (state.__setitem__(0, 1), rand(()).tolist(), m.layer(x))[2], layer=dense(6, 5)))
    assert state == [0]


def test_the_cache_of_parametrizations(run):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(dense(6, 5)))
    with nn.utils.parametrize.cached():
        with contextlib.suppress(AnalysisError):  # torch itself refuses to jit-trace here
            run(model)
        model(X).sum().backward()
    assert [parameter.grad is not None for parameter in model.parameters()] == [True, True]


@contextlib.contextmanager
def two_ranks():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("how", RUNS)
@pytest.mark.parametrize("sharding", ["fully_shard", "tensor parallel"])
def test_a_sharded_model_is_counted_or_refused_and_still_trains(how, sharding):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    if sharding == "fully_shard" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("in this torch, FSDP2 cannot train on a CPU")
    with two_ranks() as mesh:
        model = nn.Sequential(dense(6, 4))
        if sharding == "fully_shard":
            fully_shard(model, mesh=mesh)
        else:
            parallelize_module(model, mesh, {"0": ColwiseParallel()})
        if how in ("stand-ins", "real", "training"):
            assert RUNS[how](model, X) == len(X) * 6 * (4 if sharding == "fully_shard" else 2)
        else:
            with pytest.raises(AnalysisError, match="sharded model"):
                RUNS[how](model, X)
        model(X).sum().backward()
        assert model[0].weight.grad is not None


def test_a_replicated_model_is_counted_and_still_trains(run, tmp_path):
    from torch.distributed._composable import replicate

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = replicate(nn.Sequential(dense(6, 5)))
        run(model)
        model(X).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.view(x.size(0), 3.0, -1),
        lambda x: x.reshape(x.sum().long(), 2.5),
        lambda x: torch.zeros([x.size(1), "2"]),
        lambda x: x.roll([x.size(0), 1.5], [0, 1]),
        lambda x: x.view(x.size(0), 7),
    ],
)
def test_a_failed_jit_trace_leaves_later_ones_working(mistake):
    with pytest.raises(AnalysisError):
        FlopAnalyzer(Net(lambda m, x: mistake(x)), X, tracer="jit").total()

    def body(m, x):
        return m.layer(x.view(2, 2, 6).reshape(4, 6).roll([1, 1], [0, 1]) + torch.zeros(4, 6))

    assert FlopAnalyzer(Net(body, layer=dense(6, 5)), X, tracer="jit").total() == MACS


def test_a_second_fake_kernel_is_followed():
    library = torch.library.Library("detour_tests", "DEF")
    library.define("widen(Tensor x) -> Tensor")
    model = Net(lambda m, x: (y := torch.ops.detour_tests.widen(x)) @ y.T)
    for width in (3, 9):
        with torch.library._scoped_library("detour_tests", "FRAGMENT") as scoped:
            torch.library.register_fake("detour_tests::widen", lambda x, n=width: x.new_empty(4, n), lib=scoped)
            assert analyze(model, X, handles={"detour_tests::widen": lambda op: 0}).macs == 4 * width * 4
