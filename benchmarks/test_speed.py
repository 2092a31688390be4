"""A whole analyze() call beside the peers. Ratios are the peer's time over ours."""

import contextlib
import copy
import functools
import itertools
import os
import statistics
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from analyzer import analyze
from analyzer.trace.standins import layout, planner, views
from benchmarks import zoo
from benchmarks.timing import beside, medians

pytestmark = [pytest.mark.timing, pytest.mark.filterwarnings("ignore")]
MODELS = ("resnet50", "vit_b_16", "swin_t", "efficientnet_b0", "bert", "llama-70b")


def build(name):
    """The model with real weights (None where they would not fit), on meta, and its input."""
    if name == "llama-70b":
        return None, zoo.llama(zoo.LLAMA_70B), zoo.tokens(4096)["input_ids"]
    if name == "bert":
        import transformers

        real, given = transformers.BertModel(transformers.BertConfig()).eval(), zoo.tokens(128)["input_ids"]
    else:
        real, (given,), _ = zoo.torchvision_model(name, "cpu")
    return real, copy.deepcopy(real).to("meta"), given


def forget_shapes():
    planner.plans.clear()
    views.views.clear()
    layout.layouts.clear()


def with_torch(model, given):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(given)
    return counter.get_total_flops()


def peers(real, meta, given):
    """Those that can count this model."""
    import thop
    from fvcore.nn import FlopCountAnalysis

    def with_fvcore(model, given):
        analysis = FlopCountAnalysis(model, given).unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        return analysis.total()

    def with_thop(model, given):
        return thop.profile(model, (given,), verbose=False)

    found = {}
    for (name, count), (kind, model) in itertools.product(
        {"fvcore": with_fvcore, "thop": with_thop, "torch": with_torch}.items(), {"real": real, "meta": meta}.items()
    ):
        if model is not None and (name, kind) != ("fvcore", "meta"):
            run = functools.partial(count, model, given.to("meta") if kind == "meta" else given)
            with contextlib.suppress(Exception):
                run()
                found[f"{name} {kind}"] = run
    return found


def test_beside_the_fastest_peer(show):
    ratios = {"unseen shapes": [], "repeat": []}
    for name in MODELS:
        real, meta, given = build(name)
        run = functools.partial(analyze, meta if real is None else real, given)
        others = peers(real, meta, given)
        assert run().unknown_ops == {}
        survey = medians(others, warmups=0, repeats=3)
        fastest = min(survey, key=survey.get)
        contenders = {"unseen shapes": lambda run=run: (forget_shapes(), run()), "repeat": run}
        seconds = medians({**contenders, fastest: others[fastest]}, repeats=15)
        for key, column in ratios.items():
            column.append(seconds[fastest] / seconds[key])
        show(f"{name}, peers: " + ", ".join(f"{peer} {taken * 1e3:,.0f} ms" for peer, taken in survey.items()))
        results = (f"{key} {seconds[key] * 1e3:.1f} ms ({column[-1]:.1f}x)" for key, column in ratios.items())
        show(f"    analyze against {fastest} ({seconds[fastest] * 1e3:.0f} ms): {'; '.join(results)}")
    means = (f"{key} {statistics.geometric_mean(column):.1f}x" for key, column in ratios.items())
    show(f"analyze against the fastest peer, geometric mean: {'; '.join(means)}")


def test_training_step(show):
    model, ids = zoo.llama(zoo.LLAMA_8B, dtype=torch.bfloat16).train(), zoo.tokens(4096)["input_ids"]

    def torch_step():
        with FlopCounterMode(display=False) as counter:
            model(ids.to("meta")).logits.sum().backward()
        return counter.get_total_flops()

    def step():
        forget_shapes()
        return analyze(model, ids, backward=True)

    assert 2 * step().macs == torch_step()
    show(f"8B training step: {beside(medians({'analyze, unseen shapes': step, 'torch meta': torch_step}, repeats=7))}")


def test_flat_in_batch_size(show):
    model, _, _ = zoo.torchvision_model("resnet50", "cpu")
    runs = {
        f"batch {size}": functools.partial(analyze, model, torch.empty(size, 3, 224, 224)) for size in (1, 32, 1024)
    }
    assert runs["batch 1024"]().macs == 1024 * runs["batch 1"]().macs
    show(f"resnet50: {beside(medians(runs, repeats=9))}")


def test_linear_in_modules(show):
    for count in (1_000, 10_000, 100_000):
        model = nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(count)))
        run = functools.partial(analyze, model, torch.ones(1, 4))
        assert run().macs == count * 4 * 4
        seconds = medians({"analyze": run}, warmups=0, repeats=3)["analyze"]
        show(f"{count:,} modules: {seconds * 1e6 / count:.0f} µs each")


GROWTH = """
from analyzer import analyze
from benchmarks import zoo
def kibibytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))
for name, model in ("70B", zoo.llama(zoo.LLAMA_70B)), ("Mistral", zoo.causal_lm("mistral")[0]):
    for length in 4096, 131072:
        inputs = zoo.tokens(length)
        inputs["attention_mask"][:, :7] = name == "70B"
        before = kibibytes("VmRSS")
        analyze(model, kwargs=inputs)
        print(name, length, (kibibytes("VmHWM") - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_an_analysis_adds_to_the_process(show, pytestconfig):
    done = subprocess.run([sys.executable, "-c", GROWTH], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, length, added in map(str.split, done.stdout.splitlines()):
        show(f"{name} at {length} tokens adds {added} MiB to the peak of the process")
        assert int(added) < 200


def test_import_time(show, pytestconfig):
    code = (
        "import time; start = time.perf_counter(); import torch; middle = time.perf_counter(); import analyzer; "
        "end = time.perf_counter(); analyzer.analyze; print(middle - start, end - middle, time.perf_counter() - end)"
    )
    options = {"cwd": pytestconfig.rootpath, "env": {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}}
    for _ in range(2):  # the first run writes the bytecode, as installing does
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, **options)
    base, package, first_use = map(float, done.stdout.split())
    assert base > 0
    show(f"import analyzer adds {package / base:.2%} to import torch, and loading analyze() {first_use / base:.1%}")
