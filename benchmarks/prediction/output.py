"""What the benchmark gives: its tables, its plot, and the package's file of constants."""

import json
import statistics
import subprocess
import sys
from collections import defaultdict

from benchmarks.prediction.cases import peak_ms, roofline_ms

_WORST = 8
_COLUMNS = "Runs", "Count", "Median", "Mean", "Within 25%", "In range", "Roofline", "FLOPs / peak"


def table(groups):
    """A Markdown row for each group of results. The last two columns are medians."""
    rows = [_COLUMNS, ("---",) * len(_COLUMNS)]
    for name, results in groups.items():
        errors = [abs(result.outcome.error) for result in results]
        shares = (
            statistics.mean(error <= 0.25 for error in errors),
            statistics.mean(result.is_in_range for result in results),
            *(statistics.median(abs(ms(r.outcome) / r.run.ms - 1) for r in results) for ms in (roofline_ms, peak_ms)),
        )
        averages = (f"{average(errors):.1%}" for average in (statistics.median, statistics.mean))
        rows.append((name, f"{len(results):,}", *averages, *(f"{share:.0%}" for share in shares)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def grouped(results, key):
    groups = defaultdict(list)
    for result in results:
        groups[key(result.run)].append(result)
    return dict(sorted(groups.items()))


def worst_families(results):
    """By their median error. Its sign says whether the prediction is too long."""
    families = grouped(results, lambda run: run.family)
    errors = {name: statistics.median(result.outcome.error for result in group) for name, group in families.items()}
    worst = sorted(errors, key=lambda name: -abs(errors[name]))[:_WORST]
    return ", ".join(f"`{name}` {errors[name]:+.0%}" for name in worst)


def beside_neusight(results):
    lines = []
    for gpu, group in {**grouped(results, lambda run: run.gpu), "all": results}.items():
        ours = statistics.mean(abs(result.outcome.error) for result in group)
        theirs = statistics.mean(abs(result.run.peer_ms / result.run.ms - 1) for result in group)
        lines.append(f"{gpu}, {len(group)} runs: mean error {ours:.1%}, and NeuSight's own {theirs:.1%}")
    return "\n".join(lines)


def throughputs(results):
    return "\n".join(f"{r.run.workload}: tokens/s {r.run.ms / r.outcome.ms - 1:+.1%}" for r in results)


def plot(panels, path):
    """``panels`` maps a title to the groups of results that it shows."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(panels), 4.6), layout="constrained")
    for axes, (title, groups) in zip(figure.subplots(1, len(panels)), panels.items()):
        for name, results in groups.items():
            points = [result.run.ms for result in results], [result.outcome.ms for result in results]
            axes.scatter(*points, s=7, alpha=0.5, linewidths=0, label=name)
        ends = axes.dataLim.min.min() / 1.2, axes.dataLim.max.max() * 1.2
        for factor, style, label in ((1, "-", None), (0.75, ":", "25% off"), (1.25, ":", None)):
            axes.plot(ends, [factor * end for end in ends], style, color="black", linewidth=0.7, label=label)
        axes.set(title=title, xlabel="Measured, ms", ylabel="Predicted, ms", xscale="log", yscale="log")
        axes.set(xlim=ends, ylim=ends)
        axes.legend(markerscale=2, frameon=False)
    figure.savefig(path, dpi=100)


_CONSTANTS = '''"""The constants of the time model, as ``python -m benchmarks.prediction --write`` fitted them."""

# What holds for any GPU. Those up to the energies are shares of a datasheet's figure, before the power limit.
SHARED = {shared}
# The fields of a Family in rates.py.
FAMILIES: dict[str, dict[str, float]] = {families}
# The GPUs on which whole models were measured, and for each kind of cores those on which single products were.
MODELS_MEASURED = {models!r}
KERNELS_MEASURED = {kernels!r}
# The families that no measurement has much of, whose constants are therefore little more than a guess.
UNMEASURED = {unmeasured!r}
# The factors on a prediction between which seven in eight of the runs lay that were left out of a fit.
# For another GPU they are widened by how far a GPU that was left out was off as a whole.
SPREADS = {spreads!r}
'''


def write_constants(path, constants, **evidence):
    fitted = {name: json.dumps(values) for name, values in constants._asdict().items()}
    path.write_text(_CONSTANTS.format(**fitted, **evidence), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
