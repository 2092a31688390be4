"""An estimate as text, Markdown, LaTeX or CSV."""

from __future__ import annotations

from analyzer.predict.records import HOLDERS, Prediction
from analyzer.render.latex import latex_document
from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, text_paragraph, text_sheet
from analyzer.render.spreadsheet import Cell, csv_text
from analyzer.render.summary import headline, title
from analyzer.render.table import count_cell, share_cell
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


def _blocks(prediction: Prediction) -> list[Block]:
    """All but the caveats, in reading order, and not yet escaped for any format."""
    reserved = prediction.memory.reserved
    rows = [["  " * depth + name, format_bytes(n), share_cell(n, reserved)] for name, depth, n in parts(prediction)]
    counts = ", ".join(f"{name} {count_cell(n)}" for name, n in headline(prediction.report, "macs"))
    blocks: list[Block] = [
        [verdict(prediction), *findings(prediction)],
        Sheet(["Predicted memory", "Size", "Share"], rows, "lrr"),
        [f"{title(prediction.report)}.", setting(prediction), f"Counted for one pass, not predicted: {counts}."],
    ]
    if prediction.remedies:
        blocks.append(remedy_sheet(prediction))
    if sentence := no_remedy_sentence(prediction):
        blocks.append([sentence])
    return blocks


def estimate_text(prediction: Prediction, width: int | None) -> str:
    return "\n\n".join(
        text_sheet(block, width=width)
        if isinstance(block, Sheet)
        else "\n".join(text_paragraph(sentence, width=width) for sentence in block)
        for block in (*_blocks(prediction), estimate_caveats(prediction))
    )


def estimate_markdown(prediction: Prediction) -> str:
    paragraphs: list[str] = []
    for block in (*_blocks(prediction), estimate_caveats(prediction)):
        paragraphs += [markdown_sheet(block)] if isinstance(block, Sheet) else map(markdown_text, block)
    paragraphs[0] = f"**{paragraphs[0]}**"
    return "\n\n".join(paragraphs) + "\n"


def estimate_latex(prediction: Prediction) -> str:
    blocks = (block if isinstance(block, Sheet) else " ".join(block) for block in _blocks(prediction))
    return latex_document(blocks, estimate_caveats(prediction))


def estimate_csv(prediction: Prediction) -> str:
    """A row for the run, and one for each remedy. The columns are always the same, so that files can be joined."""
    memory, gpu, report = prediction.memory, prediction.gpu, prediction.report
    held = dict(memory.at_peak)
    shared: dict[str, Cell] = {
        "model": report.model_name or report.modules[0].kind,
        "gpu": gpu.name,
        "gpu_memory": gpu.memory,
    }

    def opening(remedy: str, reserved: int, peak: int) -> dict[str, Cell]:
        figures = {
            "predicted_fits": int(reserved <= gpu.memory),
            "predicted_reserved": reserved,
            "predicted_peak": peak,
        }
        return {**shared, "remedy": remedy, **figures}

    notes = [verdict(prediction), title(report), setting(prediction), *estimate_caveats(prediction)]
    run: dict[str, Cell] = {
        **opening("", memory.reserved, memory.peak),
        "predicted_cache": memory.reserved - memory.peak - memory.context,
        "predicted_context": memory.context,
        **{f"predicted_{kind.replace(' ', '_')}": held.get(kind, 0) for kind in HOLDERS},
        "peak_phase": memory.peak_phase,
        "peak_module": memory.peak_module,
        "notes": " | ".join(notes),
    }
    rows = [run, *(opening(remedy.change, remedy.reserved, remedy.peak) for remedy in prediction.remedies)]
    return csv_text(list(run), ([row.get(column, "") for column in run] for row in rows))
