"""A function, a method or another callable in a model's place."""

import functools
import sys
import threading
import types

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, Training, analyze, estimate

X = torch.ones(3, 7)
ENCODER, DECODER = nn.Linear(7, 5), nn.Linear(5, 2)
ZOO = {"small": nn.Linear(7, 2), "large": nn.Linear(7, 11)}
SEEN, CALLS = [], 0
BOTH = {"encoder": 3 * 7 * 5, "decoder": 3 * 5 * 2}


def rows(report):
    return {name: macs for name, macs in report.by_module().items() if name}


def layers(device="cpu"):
    return nn.Linear(7, 5, device=device), nn.Linear(5, 2, device=device)


def closure(device):
    encoder, decoder = layers(device)
    return lambda x: decoder(encoder(x))


def helper(device):
    encoder, decoder = layers(device)

    def encode(x):
        return encoder(x)

    return lambda x: decoder(encode(x))


def defaults(device):
    first, second = layers(device)
    return lambda x, encoder=first, *, decoder=second: decoder(encoder(x))


def chain(encoder, x, decoder):
    return decoder(encoder(x))


def partial(device):
    first, second = layers(device)
    return functools.partial(chain, first, decoder=second)


class Runner:
    def __init__(self, device="cpu"):
        self.encoder, self.decoder = layers(device)
        self.teacher, self.calls = nn.Linear(7, 99), 0

    def __call__(self, x):
        self.calls += 1
        return self.decode(self.encoder(x))

    def decode(self, x):
        return self.decoder(x)

    def run(self, x):
        return self(x)


SPELLINGS = {
    "closure": closure,
    "helper": helper,
    "defaults": defaults,
    "partial": partial,
    "object": Runner,
    "method": lambda device: Runner(device).run,
    "decorated": lambda device: torch.enable_grad()(closure(device)),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_modules_have_the_users_names(spelling, device):
    report = analyze(SPELLINGS[spelling](device), X.to(device))
    assert rows(report) == BOTH
    assert (report.params, report.memory.buffers, report.notes) == (7 * 5 + 5 + 5 * 2 + 2, 0, ())


@pytest.mark.parametrize("tracer", ["fx", "jit"])
@pytest.mark.parametrize("spelling", ["closure", "partial", "object"])
def test_the_other_tracers_agree(spelling, tracer):
    report = analyze(SPELLINGS[spelling]("cpu"), X, tracer=tracer)
    assert (rows(report), report.notes) == (BOTH, ())


def by_globals(x):
    global CALLS
    CALLS += 1
    SEEN.append(x)
    ENCODER.eval()
    return DECODER(ENCODER(x))


class UsesGlobals:
    def __call__(self, x):
        return self.inner(x)

    def inner(self, x):
        global CALLS
        CALLS += 1
        return by_globals(x)


@pytest.mark.parametrize("function", [by_globals, UsesGlobals(), lambda x: sys.modules[__name__].by_globals(x)])
@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_globals_are_named_and_left_as_they_were(function, tracer):
    is_hidden = getattr(function, "__name__", "") == "<lambda>"
    report = analyze(function, X, tracer=tracer)
    assert sorted(rows(report).values()) == sorted(BOTH.values()) and report.params == 52
    if is_hidden:  # the search cannot see this code, and so not its globals either
        globals().update(CALLS=0), SEEN.clear(), ENCODER.train()
    else:
        assert rows(report) == {name.upper(): macs for name, macs in BOTH.items()}
        assert (CALLS, SEEN, ENCODER.training) == (0, [], True)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_all_is_put_back_after_an_error(error):
    runner, count = Runner(), 0

    def failing(x):
        nonlocal count
        count += 1
        runner(x), UsesGlobals()(x)
        raise error

    before = dict(vars(nn.Module))
    with pytest.raises(AnalysisError if error is ValueError else error):
        analyze(failing, X)
    assert (count, runner.calls, CALLS, SEEN, ENCODER.training) == (0, 0, 0, [], True)
    assert dict(vars(nn.Module)) == before


def test_paths_through_containers_and_objects():
    stages, parts = list(layers()), types.SimpleNamespace(by_name={"head": nn.Linear(2, 4)}, unused=nn.Linear(9, 9))
    report = analyze(lambda x: parts.by_name["head"](stages[1](stages[0](x))), X)
    held = {"parts": 24, "parts.by_name": 24, "parts.by_name.head": 3 * 2 * 4}
    assert rows(report) == {**held, "stages": 135, "stages.0": 105, "stages.1": 30}
    assert report.params == 52 + 2 * 4 + 4


def test_a_dict_of_models_gives_the_one_that_is_named():
    assert analyze(lambda x: ZOO["small"](x), X).params == 7 * 2 + 2
    report = analyze(lambda x: ZOO["small"](x) + ZOO["LARGE".lower()](x).sum(), X)
    assert (rows(report)["ZOO.large"], report.params, report.notes) == (3 * 7 * 11, 8 * 2 + 8 * 11, ())


def test_other_models_that_lie_beside_the_one_in_use_are_left_out():
    models, name, config = [*layers(), nn.Linear(7, 99)], "small", {"scale": 2, "teacher": nn.Linear(7, 99)}
    optimizer = torch.optim.SGD([weight for model in models for weight in model.parameters()], lr=1)

    def forward(x):
        optimizer.zero_grad()
        return models[-2](models[0](x)) * config["scale"]

    report = analyze(forward, X)
    assert rows(report) == {"models": 135, "models.0": 105, "models.1": 30}
    assert (report.params, report.memory.buffers, report.notes) == (52, 0, ())
    assert analyze(lambda x: ZOO[name](x), X).params == analyze(lambda x, key: ZOO[key](x), (X, name)).params == 16

    def count():
        return len(models)

    assert analyze(lambda x: models[0](x) * count(), X).params == 52 + 8 * 99


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}, {"backward": True}, {"tracer": "jit"}])
def test_only_what_is_read_of_a_data_set_is_in_the_memory(options):
    data, mean = torch.utils.data.TensorDataset(torch.ones(1000, 7), torch.ones(1000)), torch.ones(7)
    model = nn.Linear(7, 5)
    model.register_buffer("unread", torch.ones(11))
    report = analyze(lambda: model(data[2:5][0] - mean - mean), **options)
    assert report.memory.buffers == 4 * (3 * 7 + 7 + 11)


def test_modules_as_inputs():
    encoder, decoder = layers()
    assert rows(analyze(chain, (encoder, X), {"decoder": decoder})) == BOTH


def test_a_part_stays_under_its_model_and_equal_names_are_told_apart():
    model = nn.Sequential(*layers())
    first = model[0]
    assert rows(analyze(lambda x: (first(x), model(x)), X)) == {"model": 240, "model.0": 210, "model.1": 30}
    one, other = closure("cpu"), closure("cpu")
    report = analyze(lambda x: one(x) + other(x), X)
    assert rows(report) == {**BOTH, **{f"{name}_2": macs for name, macs in BOTH.items()}}


def test_tensors_and_free_parameters():
    assert analyze(torch.matmul, (X, torch.ones(7, 5))).macs == 105
    weight = nn.Parameter(torch.ones(7, 5))
    report = analyze(lambda: X @ weight, backward=True)
    assert (report.macs, report.params, report.memory.gradients, weight.grad) == (2 * 105, 35, 4 * 35, None)


@pytest.mark.parametrize(
    "use",
    [lambda layer, x: layer(x), lambda layer, x: layer.forward(x), lambda layer, x: x @ layer.weight.T + layer.bias],
)
def test_a_module_that_is_found_only_as_it_runs_is_counted(use):
    owner = types.SimpleNamespace(layer_1=nn.Linear(7, 5))
    report = analyze(lambda x, n: use(getattr(owner, f"layer_{n}"), x), (X, 1), backward=True)
    assert (report.params, report.macs, report.memory.gradients) == (40, 2 * 105, 4 * 40)
    assert "owner.layer_1" in rows(report) and owner.layer_1.weight.grad is None


@pytest.mark.parametrize("is_warm", [True, False])
def test_a_cached_model(is_warm):
    load = functools.cache(lambda: nn.Linear(7, 5))
    if is_warm:
        load()
    report = analyze(lambda x: load()(x), X)
    assert (report.macs, load.cache_info().currsize) == (105, is_warm)
    if is_warm:
        assert (rows(report), report.params) == ({"Linear": 105}, 40)
    else:
        assert "params leaves out 40 parameters of modules that the call builds" in report.notes[0]


def test_a_mode_that_is_set_on_the_original_holds_for_the_run():
    class Owner:
        net = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5))

        def __call__(self, x):
            return Owner.net.eval()(x)

    assert analyze(Owner(), X[:1]).params == 40 + 10  # in train mode a batch norm refuses one sample
    assert Owner.net.training


def test_a_hook_and_the_function_share_their_state():
    (encoder, decoder), features = layers(), {"last": torch.ones(1, 5)}
    encoder.register_forward_hook(lambda module, args, output: features.update(last=output))

    def probe(x):
        encoder(x)
        return decoder(features["last"])

    assert rows(analyze(probe, X)) == BOTH and features["last"].shape == (1, 5)


def test_another_thread_keeps_the_real_global():
    results = []

    class Other(threading.Thread):
        def run(self):
            start.wait()
            results.append(ENCODER(X))
            done.set()

    start, done = threading.Event(), threading.Event()
    (thread := Other()).start()
    assert analyze(lambda x: (start.set(), done.wait(), ENCODER(x)), X).macs == 105
    thread.join()
    assert torch.equal(results[0], ENCODER(X))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(7, 5), nn.Linear(7, 9)

    def encode_image(self, x, times=1):
        return [self.image(x) for _ in range(times)]


def test_a_modules_method_equals_method():
    model = Towers()
    assert analyze(model.encode_image, X).table() == analyze(model, X, method="encode_image").table()
    assert rows(analyze(functools.partial(model.encode_image, times=2), X)) == {"image": 210, "text": 0}
    assert analyze(ENCODER.__call__, X).table() == analyze(ENCODER.forward, X).table() == analyze(ENCODER, X).table()
    assert analyze(Runner(), X[:, :5], method="decode").macs == 30


def test_training_and_estimates_equal_those_of_a_module():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.GELU()) for _ in range(3)))
    for options in ({"backward": True, "optimizer": "adam"}, {"device": "cuda"}, {"handles": {nn.GELU: lambda op: 1}}):
        ours, plain = analyze(lambda x: model(x), X, **options), analyze(model, X, **options)
        assert (ours.macs, ours.flops, ours.memory.peak) == (plain.macs, plain.flops, plain.memory.peak)
    for training in (None, Training("adamw", checkpoint=True)):
        ours, plain = (estimate(each, X, gpu="t4", training=training) for each in (lambda x: model(x), model))
        assert (ours.memory.peak, ours.ms) == (plain.memory.peak, pytest.approx(plain.ms, rel=0.2))


def test_a_function_that_takes_a_training_step_itself():
    model = nn.Linear(7, 5)
    optimizer, weight = torch.optim.Adam(model.parameters()), model.weight.clone()

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    report = analyze(step, X)
    assert report.macs == 2 * 105 and "first step" in report.notes[-1]
    assert not optimizer.state and model.weight.grad is None and torch.equal(model.weight, weight)
    step(X)
    report = analyze(step, X)
    assert report.memory.buffers == 4 * (2 * 40 + 2) and "first step" not in report.notes[-1]  # with two step counts


def test_the_title_names_the_callable():
    names = [
        analyze(each, X).model_name for each in (by_globals, closure("cpu"), Runner(), Runner().run, partial("cpu"))
    ]
    assert names == ["by_globals", "lambda", "Runner", "Runner.run", "chain"]


def lazily(x):
    yield ENCODER(x)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Runner, {}, "not the class Runner"),
        ("resnet50", {}, "not a str"),
        (types.SimpleNamespace(), {}, "not a SimpleNamespace"),
        (Runner(), {"method": "decod"}, "choose from 'decode', 'run'"),
        (lazily, {}, "runs none of its code"),
    ],
)
def test_what_cannot_be_called_is_refused(model, options, message):
    with pytest.raises(AnalysisError, match=message):
        analyze(model, X, **options)
