"""Estimates written out by hand, so that what a rendering should say follows from the arithmetic here."""

from dataclasses import replace

from analyzer.analysis.counts import Moment
from analyzer.estimates import Estimate
from analyzer.predict.gpu import Gpu
from analyzer.predict.records import GpuMemory, Remedy
from analyzer.predict.times import Time, TimeEntry
from analyzer.predict.training import Training
from tests.render.samples import AWKWARD_NAMES, awkward, stack

MIB, GIB = 2**20, 2**30
CARD = Gpu("my card", "24GiB", context="512MiB", peak_flops={"bfloat16": "71T"}, bandwidth="936GB/s", sms=82)


def on_cuda(report):
    return replace(report, memory=replace(report.memory, device="cuda"), mode="train", model_name="nets:stack")


def memory_of(at_peak, timeline, report, *, cache):
    """The peak is the timeline's highest moment, and the context is 512 MiB."""
    held, top = dict(at_peak), max(timeline)
    assert top.bytes == sum(held.values())
    return GpuMemory(
        params=held["parameters"],
        buffers=0,
        inputs=24,
        outputs=56,
        saved=held.get("activations", 0),
        gradients=held.get("gradients", 0),
        optimizer=held.get("optimizer state", 0),
        peak=top.bytes,
        peak_module=report.modules[top.module].name,
        device="cuda",
        timeline=timeline,
        reserved=top.bytes + cache + 512 * MIB,
        context=512 * MIB,
        peak_phase=top.phase,
        at_peak=at_peak,
    )


def remedy(change, gibibytes):
    reserved = int(gibibytes * GIB)
    return Remedy(change, reserved - GIB, reserved, reserved <= CARD.memory)


def misfit():
    """30 GiB in the optimizer's step, with 1.5 GiB of cache and the context, is 32 GiB on a card of 24."""
    report = on_cuda(stack(train=True))
    at_peak = (("optimizer state", 12 * GIB), ("parameters", 6 * GIB), ("gradients", 6 * GIB), ("temporaries", 6 * GIB))
    levels = [(18, 0, "forward"), (21, 4, "forward"), (23, 17, "forward"), (25, 17, "backward"), (26, 4, "recompute")]
    levels += [(24, 1, "backward"), (30, 0, "optimizer"), (18, 0, "optimizer")]
    timeline = tuple(Moment(level * GIB, module, phase) for level, module, phase in levels)
    return Estimate(
        report=report,
        gpu=CARD,
        memory=memory_of(at_peak, timeline, report, cache=3 * GIB // 2),
        training=Training("adamw", accumulate=4, checkpoint=("Block",), master_weights=True),
        autocast="bfloat16",
        remedies=(remedy("a fused optimizer", 28), remedy("an 8-bit optimizer", 23.5), remedy("Adafactor", 16)),
        notes=(*report.notes, "the loss is the sum of the outputs"),
    )


def fitting(report=None):
    """Inference: 7 GiB in the last module, with 0.5 GiB of cache and the context, is 8 GiB on a card of 24."""
    report = report or replace(on_cuda(stack()), unknown=(), notes=())
    at_peak = (("parameters", 6 * GIB), ("activations", GIB - 8 * MIB), ("workspace", 8 * MIB), ("buffers", 0))
    timeline = (Moment(6 * GIB, 0, "forward"), Moment(7 * GIB, len(report.modules) - 1, "forward"))
    memory = memory_of(at_peak, timeline, report, cache=GIB // 2)
    return Estimate(report=report, gpu=CARD, memory=memory, training=None, autocast=None, notes=report.notes)


def timed(**changes):
    """A step of 800 ms on 8 samples of 500 tokens, whose 28.4T FLOPs would take half of that at the peak.

    The stem takes 60 ms, the blocks 140, 160, 160 and 160, the head 70 and the optimizer 50.
    """
    report = replace(on_cuda(stack(train=True)), unknown=(), notes=())
    index = {row.name: at for at, row in enumerate(report.modules)}

    def entry(name, operator, phase, *, compute=0.0, memory=0.0, host=0.0):
        flops = int(compute * 40e9)  # 40 TFLOP/s, at 400 FLOPs a byte
        return TimeEntry(index[name], operator, phase, 1, flops, flops // 400 or 10**9, compute, memory, host)

    entries = [
        entry("stem", "linear", "forward", compute=20.0),
        entry("stem", "relu", "forward", memory=6.0, host=14.0),
        entry("stem", "linear", "recompute", compute=20.0),
    ]
    for n in range(4):
        entries += [
            entry(f"layers.{n}", "add", "forward", memory=10.0),
            entry(f"layers.{n}.up", "linear", "forward", compute=30.0),
            entry(f"layers.{n}.up", "mm", "backward", compute=60.0 if n else 40.0),
            entry(f"layers.{n}.down", "linear", "forward", compute=20.0),
            entry(f"layers.{n}.down", "mm", "backward", compute=40.0),
        ]
    entries += [entry("head", "linear", "forward", compute=25.0), entry("head", "mm", "backward", compute=45.0)]
    entries.append(entry("", "adamw", "optimizer", memory=50.0))
    time = Time(
        entries=tuple(entries),
        ms_range=(700.0, 1000.0),
        peak_dtype="bfloat16",
        peak_flops=71e12,
        model_flops=28_400 * 10**9,
        hardware_flops=34_080 * 10**9,
        samples=8,
        tokens=4000,
    )
    return replace(fitting(report), training=Training(), compiled=True, time=replace(time, **changes))


def awkward_estimate():
    """A misfit with markup in every place that a user's text can reach."""
    entries = (TimeEntry(at, name, "forward", 1, 8, 4, at / 7, 0.1, 0.0) for at, name in enumerate(AWKWARD_NAMES, 1))
    time = timed(entries=tuple(entries), extrapolated=tuple(AWKWARD_NAMES), untimed=tuple(AWKWARD_NAMES)).time
    return replace(
        fitting(replace(awkward(), model_name="=cmd|<u>")),
        gpu=Gpu("=1+1 </h2><i>*x*_\x1b[31m 5% #", "4GiB", bandwidth="1TB/s"),
        time=time,
        training=Training(checkpoint=AWKWARD_NAMES),
        autocast="<b>half",
        remedies=tuple(Remedy(name, 5 * GIB, 6 * GIB, False) for name in AWKWARD_NAMES),
    )
