"""An estimate as text, Markdown or LaTeX."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from analyzer.predict.records import Prediction
from analyzer.render.estimate_view import PLAIN, EstimateView
from analyzer.render.latex import latex_document
from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, text_paragraph, text_sheet
from analyzer.render.speed import asked_paragraphs, speed_sentences
from analyzer.render.summary import headline, title
from analyzer.render.table import count_cell, share_cell
from analyzer.render.time_rows import time_tables
from analyzer.render.units import format_bytes
from analyzer.render.verdict import (
    estimate_caveats,
    findings,
    no_remedy_sentence,
    parts,
    remedy_sheet,
    setting,
    verdict,
)

Block = Sheet | list[str]  # a table, or sentences that belong together


def _blocks(prediction: Prediction, view: EstimateView) -> list[Block]:
    """All but the caveats, in reading order, and not yet escaped for any format."""
    reserved = prediction.memory.reserved
    rows = [["  " * depth + name, format_bytes(n), share_cell(n, reserved)] for name, depth, n in parts(prediction)]
    counts = ", ".join(f"{name} {count_cell(n)}" for name, n in headline(prediction.report, "macs"))
    extent = " for one pass" if prediction.report.generation is None else ""
    extent += (
        " of one replica through all its stages" if prediction.parallel and prediction.parallel.pipeline > 1 else ""
    )
    blocks: list[Block] = [
        [verdict(prediction), *findings(prediction)],
        speed_sentences(prediction),
        *asked_paragraphs(prediction, view),
        Sheet(["Predicted memory", "Size", "Share"], rows, "lrr"),
        [f"{title(prediction.report)}.", setting(prediction), f"Counted{extent}, not predicted: {counts}."],
    ]
    if prediction.remedies:
        blocks.append(remedy_sheet(prediction))
    if sentence := no_remedy_sentence(prediction):
        blocks.append([sentence])
    if prediction.time is not None:
        blocks += time_tables(prediction.report, prediction.time, view.max_depth)
    return list(filter(None, blocks))


def estimate_text(prediction: Prediction, width: int | None, view: EstimateView = PLAIN) -> str:
    return blocks_as_text([*_blocks(prediction, view), estimate_caveats(prediction)], width)


def estimate_markdown(prediction: Prediction, view: EstimateView = PLAIN) -> str:
    return blocks_as_markdown([*_blocks(prediction, view), estimate_caveats(prediction)])


def estimate_latex(prediction: Prediction, view: EstimateView = PLAIN) -> str:
    return blocks_as_latex(_blocks(prediction, view), estimate_caveats(prediction))


def blocks_as_text(blocks: Iterable[Block], width: int | None) -> str:
    return "\n\n".join(
        text_sheet(block, width=width)
        if isinstance(block, Sheet)
        else "\n".join(text_paragraph(sentence, width=width) for sentence in block)
        for block in blocks
    )


def blocks_as_markdown(blocks: Iterable[Block]) -> str:
    """The first sentence is bold."""
    paragraphs: list[str] = []
    for block in blocks:
        paragraphs += [markdown_sheet(block)] if isinstance(block, Sheet) else map(markdown_text, block)
    paragraphs[0] = f"**{paragraphs[0]}**"
    return "\n\n".join(paragraphs) + "\n"


def blocks_as_latex(blocks: Iterable[Block], remarks: Sequence[str]) -> str:
    return latex_document((block if isinstance(block, Sheet) else " ".join(block) for block in blocks), remarks)
