"""Reports written out by hand, so that what a rendering should say follows from the arithmetic here."""

import os
from dataclasses import replace

from analyzer.analysis.counts import Entry, Memory, ModuleRow, Moment, Unknown
from analyzer.report import Report
from handles import TensorSpec

AWKWARD_NAMES = [
    "=1+1",
    "+x",
    "-x",
    "@SUM(A1)",
    " =padded",
    "＝wide",
    'a,"b";c',
    "a|b\\|c",
    "*x* _y_ `z` [l](u) <i>&amp;",
    "[1em] 5% #1 $x^2$ {~} \\relax --- 'q'",
    "</script><!-- <b>{{ 7 * 7 }}",
    "red\x1b[31m\ttab\nline\u202e",
    "größe é 层 🙂",
    "lone\ud800",
]


def module(name, *, kind="Block", calls=1, params=0, trainable=None, saved=0, shape=(2, 3), macs=0, backward=0):
    return name, kind, calls, params, params if trainable is None else trainable, saved, shape, macs, backward


def report_of(*modules, notes=(), unknown=()):
    """Modules are in tree order, the root first. A MAC is two FLOPs of ``linear``."""
    index, rows, entries = {}, [], []
    for at, (name, kind, calls, params, trainable, saved, shape, macs, backward) in enumerate(modules):
        index[name] = at
        parent = index[name.rpartition(".")[0]] if at else -1
        shapes, nbytes = ((shape,), TensorSpec(shape).nbytes) if calls else ((), 0)
        rows.append(ModuleRow(name, parent, kind, calls, params, trainable, saved, shapes, nbytes))
        for operator, phase, n in (("linear", "forward", macs), ("mm", "backward", backward)):
            if n:
                entries.append(Entry(at, operator, "matmul", phase, 1, n, 2 * n, n, n, 6, 48))
    weights, last = 4 * sum(row.params for row in rows), len(rows) - 1
    timeline = (Moment(weights + 24, 0, "forward"), Moment(weights + 2072, last, "forward"))
    memory = Memory(weights, 0, 24, 24, 0, 0, 0, weights + 2072, rows[last].name, "cpu", timeline)
    missing = tuple(Unknown(index[name], operator, calls) for name, operator, calls in unknown)
    return Report(tuple(rows), tuple(entries), missing, (TensorSpec((2, 3)),), memory, tuple(notes), "dispatch")


def stack(*, train=False):
    """A stem, four blocks with work of their own, an idle module, a free one and a head."""
    factor, saved = (2, 1024) if train else (0, 0)

    def layer(name, kind, params, macs, **more):
        return module(name, kind=kind, params=params, macs=macs, backward=factor * macs, saved=saved, **more)

    modules = [module("", kind="Net"), layer("stem", "Linear", 70, 1_000, trainable=0 if train else None)]
    modules.append(module("layers", kind="ModuleList", calls=0))
    for n in range(4):
        modules += [
            layer(f"layers.{n}", "Block", 0, 50),
            layer(f"layers.{n}.up", "Linear", 300, 1_200),
            layer(f"layers.{n}.down", "Linear", 200, 800),
        ]
    modules += [module("spare", kind="Linear", calls=0, params=9), module("drop", kind="Dropout")]
    modules.append(layer("head", "Linear", 21, 800, shape=(2, 7)))
    report = report_of(*modules, notes=["count depends on the data"], unknown=[("head", "mylib::scan", 2)])
    relu = Entry(1, "relu", "activation", "forward", 1, 0, 6, 0, 3, 0, 48)
    report = replace(report, entries=(*report.entries, relu))
    if not train:
        return report
    redone = Entry(1, "linear", "matmul", "recompute", 1, 1_000, 2_000, 1_000, 1_000, 6, 48)
    timeline = (*report.memory.timeline, Moment(9_000, 1, "recompute"), Moment(8_500, 1, "backward"))
    memory = replace(report.memory, saved=14 * 1024, gradients=4 * 2_021, optimizer=8 * 2_021, timeline=timeline)
    return replace(report, entries=(*report.entries, redone), memory=memory)


def awkward():
    modules = [module(name, kind=name, params=1, macs=2) for name in AWKWARD_NAMES]
    note = "# " + " ".join(AWKWARD_NAMES)
    root = module("", kind="</title><b>Net_1")
    return report_of(root, *modules, notes=[note], unknown=[(AWKWARD_NAMES[10], "<i>::op_", 1)])


def check_golden(path, text):
    """Set UPDATE_GOLDEN=1 to overwrite the file with what the code gives now."""
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8", newline="\n")
    assert text == path.read_text(encoding="utf-8")
