"""What programs are written against. public_names.txt may gain lines and keyword-only options; nothing may go."""

import inspect
import re
from enum import Enum
from pathlib import Path

import pytest

import analyzer
import handles
from analyzer import errors, measure, ptflops, testing, thop
from analyzer.analysis.changes import Change
from analyzer.analysis.counts import Memory, ModuleRow, Moment
from analyzer.analysis.timings import Layer
from analyzer.cli import main
from analyzer.cli.app import _COMMANDS
from analyzer.comparison import Comparison
from analyzer.plans import Plans
from analyzer.predict.plans import Plan
from analyzer.predict.records import GpuMemory, Remedy
from analyzer.scaling import Scaling
from analyzer.tables import SideBySide
from tests.render.samples import check_golden

HERE = Path(__file__).parent
HOMES = (analyzer, testing, thop, ptflops, handles)
PUBLIC = {f"{home.__name__}.{name}": getattr(home, name) for home in HOMES for name in home.__all__}
PUBLIC |= {"analyzer.measure.Profile": measure.Profile, "analyzer.errors.AnalysisWarning": errors.AnalysisWarning}
RESULTS = {"compare()": Comparison, "scale()": Scaling, "Report.memory": Memory}
RESULTS |= {"Report.modules[i]": ModuleRow, "Report.memory.timeline[i]": Moment, "compare().changes()[i]": Change}
RESULTS |= {"Profile.layers()[i]": Layer, "Estimate.memory": GpuMemory, "Estimate.remedies[i]": Remedy}
RESULTS |= {"plan()": Plans, "plan()[i]": Plan, "side_by_side()": SideBySide}
INTERNAL = {
    "entries",
    "unknown",
    "roof",
    "time",
    "cache_overlap",
    "cluster",
    "plans",
    "is_batch_first",
}  # fields that the renderers read
NOT_CONSTRUCTED = (analyzer.Report, analyzer.Estimate, measure.Profile, *RESULTS.values())


def signature(function):
    parameters = [item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def describe(name, thing):
    if not inspect.isclass(thing):
        return [name + signature(thing)]
    plain = issubclass(thing, (BaseException, Enum)) or thing in NOT_CONSTRUCTED
    lines = [name if plain else name + signature(thing)]
    ours = [base for base in thing.__mro__ if base.__module__.partition(".")[0] in ("analyzer", "handles")]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(member for member in members - INTERNAL if not member.startswith("_")):
        found = getattr(thing, member, None)
        lines.append(f"    {member}{signature(found) if inspect.isroutine(found) and callable(found) else ''}")
    return lines


def test_signatures_and_flags(capsys):
    lines = [line for name, thing in (PUBLIC | RESULTS).items() for line in describe(name, thing)]
    for command in [[], *([name] for name in sorted(_COMMANDS))]:
        assert main([*command, "--help"]) == 0
        flags = set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", capsys.readouterr().out.partition("options:")[2], re.M))
        lines.append(" ".join(["flop-analyzer", *command, *sorted(flags)]))
    check_golden(HERE / "public_names.txt", "\n".join(lines) + "\n")


@pytest.mark.parametrize("name", PUBLIC)
def test_has_an_example_and_is_in_the_reference(name):
    assert ">>>" in PUBLIC[name].__doc__
    assert re.search(rf"[`.]{name.rpartition('.')[2]}[`(]", (HERE.parent / "docs/api.md").read_text(encoding="utf-8"))
