"""The plans that a search found, as text, Markdown, LaTeX or CSV."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from analyzer.predict.parallel import TOO_FEW_FOR_1F1B
from analyzer.predict.plans import Plan, Search
from analyzer.render import speed
from analyzer.render.estimate_table import Block, blocks_as_latex, blocks_as_markdown, blocks_as_text
from analyzer.render.estimate_view import Work
from analyzer.render.ranks import cluster_words, layout_words
from analyzer.render.sheet import Sheet
from analyzer.render.spreadsheet import Cell, csv_text
from analyzer.render.units import format_bytes
from analyzer.render.verdict import CLOSE_PERCENT, is_close

_HOURS_PER_DAY = 24


class PlanView(NamedTuple):
    top: int | None = 10  # rows
    work: Work | None = None
    command: str = ""  # an estimate's, up to the options that a row adds
    price: float | None = None  # of a GPU-hour, in any currency


def _options_of(search: Search, plan: Plan) -> str:
    """What ``flop-analyzer estimate`` needs, beside the search's own options, to give this plan."""
    parallel = plan.parallel
    sizes = {"dp": parallel.data, "tp": parallel.tensor, "pp": parallel.pipeline}
    words = [f"--{name} {size}" for name, size in sizes.items()]  # even a 1, which --network and --tp-plan need
    words += [f"--shard {parallel.shard}"] if parallel.shard else []
    words += [f"--batch {plan.micro_batch}"] if search.is_batch_first else []
    words += [f"--accumulate {plan.training.accumulate}"]
    return " ".join([*words, *(["--checkpoint"] if plan.training.checkpoint != search.training.checkpoint else [])])


def plans_text(search: Search, view: PlanView, width: int | None) -> str:
    """The command is one line however long it is, so that it can be copied."""
    best = search.plans[0] if search.plans else search.smallest
    rerun = ""
    if view.command and best:
        rerun = f"\n\nFor the first row in full:\n  {view.command} {_options_of(search, best)}"
    return f"{blocks_as_text(_blocks(search, view), width)}{rerun}\n\n{blocks_as_text([_remarks(search, view)], width)}"


def _blocks(search: Search, view: PlanView) -> list[Block]:
    where = f"{search.cluster.gpus:,} x {search.gpu.name}"
    choices = [search.training.optimizer or "no optimizer", f"a global batch of {search.global_batch:,}"]
    choices += ["master weights"] * search.training.master_weights + ["compiled"] * search.compiled
    choices += [f"autocast to {search.autocast}"] if search.autocast else []
    setting = f"Setting: {'; '.join([*choices, cluster_words(search.cluster)])}."
    if not search.plans:
        opening = [f"No plan for {search.model_name} is predicted to fit on {where}.", _fewest(search), setting]
        return [opening, *([_sheet(search, [search.smallest], view)] if search.smallest else [])]
    count, shown = len(search.plans), search.plans[: view.top]
    found = f"{count:,} plan{'s' * (count > 1)} for {search.model_name} {'are' if count > 1 else 'is'}"
    cut = f"; these are the fastest {len(shown)}" if len(shown) < count else ", fastest first" * (count > 1)
    return [[f"{found} predicted to fit on {where}{cut}.", setting], _sheet(search, shown, view)]


def _fewest(search: Search) -> str:
    if (plan := search.smallest) is None:
        return "No number of these GPUs would do at this global batch. A shorter input, or a larger GPU, may."
    return f"The fewest that would do are {plan.parallel.gpus:,}: {layout_words(plan.parallel)}."


def _sheet(search: Search, plans: tuple[Plan, ...] | list[Plan], view: PlanView) -> Sheet:
    has_tokens = plans[0].tokens_per_second is not None
    header = ["DP", "Shard", "TP", "PP", "Batch", "Accum", "Checkpoint", "Need", "Step", "Checked"]
    header += ["Tokens/s" if has_tokens else "Samples/s", "MFU", *(["Days"] if view.work else [])]
    header += ["Cost"] if view.price else []
    rows = []
    for plan in plans:
        parallel, training, reserved = plan.parallel, plan.training, plan.memory.reserved
        row = [str(parallel.data), parallel.shard or "none", str(parallel.tensor), str(parallel.pipeline)]
        row += [str(plan.micro_batch), str(training.accumulate), "yes" if training.checkpoint else "no"]
        row += ["*" * is_close(reserved, search.gpu) + format_bytes(reserved), speed.duration(plan.ms)]
        row += ["no" if plan.extrapolated else "yes"]
        row += [speed.rough(plan.tokens_per_second or plan.samples_per_second), speed.percent(plan.mfu)]
        row += [speed.rough(_days(plan, view) or 0)] if view.work else []
        rows.append([*row, *([speed.rough(_cost(plan, view) or 0)] if view.price else [])])
    mfu = header.index("MFU")  # it and the rate before it follow from the step's time
    return Sheet(header, rows, "llrrrrlrrl".ljust(len(header), "r"), spare=(mfu, mfu - 1))


def _days(plan: Plan, view: PlanView) -> float | None:
    return view.work and plan.days(**{view.work.unit: view.work.amount})


def _cost(plan: Plan, view: PlanView) -> float | None:
    days = _days(plan, view)
    return days and view.price and days * _HOURS_PER_DAY * plan.parallel.gpus * view.price


def _fastest_checked(search: Search) -> list[str]:
    """Said only if it is not the first. It may be below the rows that are shown."""
    rank, plan = next(((at, plan) for at, plan in enumerate(search.plans, 1) if not plan.extrapolated), (0, None))
    if plan is None or rank == 1:
        return []
    slower = speed.percent(plan.ms / search.plans[0].ms - 1)
    return [f"The fastest checked plan is number {rank}, {slower} slower than the first."]


def _remarks(search: Search, view: PlanView) -> list[str]:
    shown = search.plans[: view.top] or tuple(filter(None, [search.smallest]))
    legend = "All figures are predicted. Need is the fullest GPU's, and Batch one replica's micro-batch."
    checked = "Checked: against measured runs of this kind. Otherwise the time is extrapolated."
    ranges = "A row's estimate has its time's range. Plans within a few percent are a tie: prefer a checked one."
    remarks = [legend, checked, ranges, *_fastest_checked(search)] if shown else []
    if shown and view.work:
        remarks.append(f"Days are for {speed.work_text(*view.work)}, without data loading or restarts.")
    if shown and view.price:
        remarks.append(f"Cost is for those days, at {speed.price_text(view.price)} a GPU-hour.")
    if any(is_close(plan.memory.reserved, search.gpu) for plan in shown):
        remarks.append(f"A need within {CLOSE_PERCENT}% of the GPU's memory (*) may go either way in a real run.")
    if any(plan.training.accumulate < plan.parallel.pipeline for plan in shown):
        remarks.append(TOO_FEW_FOR_1F1B)
    return [*remarks, "Not tried: expert and context parallelism.", *(f"Note: {note}" for note in search.notes)]


def plan_rows(search: Search, view: PlanView) -> tuple[list[str], list[list[Cell | None]]]:
    """The CSV's header and rows: every plan that fits, or the smallest one that would."""
    header = """model gpu gpus data shard tensor pipeline micro_batch accumulate checkpoint predicted_peak
        predicted_reserved predicted_ms predicted_samples_per_second predicted_tokens_per_second predicted_mfu
        extrapolated predicted_days price predicted_cost notes""".split()
    rows: list[list[Cell | None]] = []
    for plan in search.plans or filter(None, [search.smallest]):
        parallel, training = plan.parallel, plan.training
        row: list[Cell | None] = [search.model_name, search.gpu.name, parallel.gpus]
        row += [parallel.data, parallel.shard or "none"]
        row += [parallel.tensor, parallel.pipeline, plan.micro_batch, training.accumulate]
        row += [int(bool(training.checkpoint)), *plan.memory, plan.ms, plan.samples_per_second]
        row += [plan.tokens_per_second, plan.mfu, int(plan.extrapolated)]
        row += [_days(plan, view), view.price, _cost(plan, view)]
        said = [*_blocks(search, view._replace(top=None))[0], *_remarks(search, view)] if not rows else []
        rows.append([*row, " | ".join(map(str, said))])
    return header, rows


FORMATS: dict[str, Callable[[Search, PlanView], str]] = {
    ".txt": lambda search, view: plans_text(search, view._replace(command=""), None) + "\n",
    ".csv": lambda search, view: csv_text(*plan_rows(search, view)),
    ".md": lambda search, view: blocks_as_markdown([*_blocks(search, view), _remarks(search, view)]),
    ".tex": lambda search, view: blocks_as_latex(_blocks(search, view), _remarks(search, view)),
}
