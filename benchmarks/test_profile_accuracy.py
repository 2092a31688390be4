"""Own times against the plain latency, and their ranking against torch.profiler's. Figures are shown, not asserted."""

import statistics
from collections import Counter

import pytest
import torch
import torchvision

from analyzer import profile
from benchmarks.timing import medians

pytestmark = pytest.mark.timing
ROUNDS, REPEATS = 3, 7
PREFIX = "module:"


def profiler_own_ms(model, x):
    """Each module's median own time by torch.profiler, from ranges that hooks on the model itself open and close."""
    ranges, hooks = [], []

    def opener(name):
        return lambda *_: ranges.append(torch.profiler.record_function(PREFIX + name).__enter__())

    for name, module in model.named_modules():
        hooks.append(module.register_forward_pre_hook(opener(name)))
        hooks.append(module.register_forward_hook(lambda *_: ranges.pop().__exit__(None, None, None)))
    passes = []
    for _ in range(REPEATS):
        with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as session:
            model(x)
        own = Counter()
        for event in session.events():
            if event.name.startswith(PREFIX):
                inner = sum(child.cpu_time_total for child in event.cpu_children if child.name.startswith(PREFIX))
                own[event.name.removeprefix(PREFIX)] += (event.cpu_time_total - inner) / 1e3
        passes.append(own)
    for hook in hooks:
        hook.remove()
    return middle(passes)


def middle(samples):
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


def spearman(first, second):
    ranks = [[sorted(times.values()).index(times[name]) for name in first] for times in (first, second)]
    return statistics.correlation(*ranks)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("name", ["resnet50", "vit_b_16"])
def test_own_times(name, show):
    model, x = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 224, 224)
    rounds = []
    for _ in range(ROUNDS):  # in turns, so that a busy spell falls on all alike
        result = profile(model, x, warmup=1, repeats=REPEATS, peak_flops=1, bandwidth=1)
        with torch.no_grad():
            direct_ms = medians({"direct": lambda: model(x)}, repeats=REPEATS)["direct"] * 1e3
        rounds.append((result, direct_ms, profiler_own_ms(model, x)))
    ours = middle([{layer.name: layer.ms for layer in result.layers(own=True)} for result, _, _ in rounds])
    theirs = middle([own for _, _, own in rounds])
    assert ours.keys() == theirs.keys()
    to_plain = statistics.median(result.timings.total_ms / result.timings.plain_ms for result, _, _ in rounds)
    to_direct = statistics.median(result.timings.total_ms / direct_ms for result, direct_ms, _ in rounds)
    slowest = [set(sorted(times, key=times.get)[-10:]) for times in (ours, theirs)]
    show(
        f"profile {name}: own times add up to {to_plain:.3f}x the plain latency and "
        f"{to_direct:.3f}x a direct call of the model (target: 0.9 to 1.1)"
    )
    show(
        f"profile {name}: beside torch.profiler over {len(ours)} modules, rank correlation "
        f"{spearman(ours, theirs):.3f}, and {len(slowest[0] & slowest[1])} of the 10 slowest in common"
    )
