"""An estimate as one HTML file: the prediction, and under it the report's page for the exact counts."""

from __future__ import annotations

from typing import Any

from analyzer.predict.records import Prediction
from analyzer.render import speed, verdict
from analyzer.render.estimate_view import PLAIN, EstimateView
from analyzer.render.page import count_tiles, fill_template
from analyzer.render.page_data import script_data, timeline_data
from analyzer.render.table import share_cell
from analyzer.render.time_page import roof_text, time_tiles, with_time
from analyzer.render.units import format_bytes

# The name of each part's colour in page.css. A part without one is a sum of others.
_COLOURS = {
    "parameters": "conv",
    "buffers": "resample",
    "inputs": "pooling",
    "activations": "attention",
    "gradients": "norm",
    "optimizer state": "matmul",
    "temporaries": "recurrent",
    "workspace": "activation",
    "gathered weights": "forward",
    "communication buffers": "communication",
    verdict.CACHE: "other",
    verdict.CONTEXT: "context",
}


def estimate_page(prediction: Prediction, view: EstimateView = PLAIN) -> str:
    report, memory, gpu = prediction.report, prediction.memory, prediction.gpu
    scale = max(memory.reserved, gpu.memory)  # the bytes of the bar's whole width
    tones = [_tone(remedy.reserved, prediction) for remedy in prediction.remedies]
    remedies = verdict.remedy_sheet(prediction)
    data = script_data(report, "macs") | {"timeline": timeline_data(memory, predicted=True)}
    return fill_template(
        "estimate.html",
        report,
        data=with_time(data, prediction),
        tiles=count_tiles(report, "macs"),
        caveats=verdict.estimate_caveats(prediction),
        verdict=verdict.verdict(prediction),
        tone=_tone(memory.reserved, prediction),
        findings=verdict.findings(prediction),
        setting=verdict.setting(prediction),
        parts=[_part(part, memory.reserved, scale) for part in verdict.parts(prediction)],
        capacity=format_bytes(gpu.memory),
        capacity_percent=100 * gpu.memory / scale,
        remedy_header=remedies.header,
        remedies=list(zip(remedies.rows, tones)),
        no_remedy=verdict.no_remedy_sentence(prediction),
        speed=speed.speed_sentences(prediction),
        asked=speed.asked_paragraphs(prediction, view),
        time_tiles=time_tiles(prediction, view),
        has_optimizer=prediction.time is not None and "optimizer" in prediction.by_phase(),
        roof=roof_text(prediction),
    )


def _tone(reserved: int, prediction: Prediction) -> str:
    if verdict.is_close(reserved, prediction.gpu):
        return "close"
    return "fits" if reserved <= prediction.gpu.memory else "misfit"


def _part(part: verdict.Part, reserved: int, scale: int) -> dict[str, Any]:
    return {
        **part._asdict(),
        "size": format_bytes(part.bytes),
        "share": share_cell(part.bytes, reserved),
        "colour": _COLOURS.get(part.name),
        "percent": 100 * part.bytes / scale,
    }
