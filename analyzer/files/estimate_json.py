"""The JSON form of an estimate. Every version that was ever written must stay readable.

Each thing that is predicted has a field of its own at the top, as ``memory`` has. A reader ignores fields that it does
not know, so another can be added within this version.
"""

from __future__ import annotations

from typing import Any

from analyzer.errors import AnalysisError
from analyzer.files import gpu_json, report_json, time_json
from analyzer.files.document import Field, open_document
from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import Parallel
from analyzer.predict.records import HOLDERS, LOOP_PHASES, GpuMemory, Prediction, Remedy
from analyzer.predict.training import Training
from analyzer.render.estimate_csv import asked_cells
from analyzer.render.estimate_view import PLAIN, EstimateView

FORMAT = "flop-analyzer estimate"
VERSION = 1
_PARALLEL_SIZES = ("data", "tensor", "pipeline", "gpus_per_node")


def encode(prediction: Prediction, view: EstimateView = PLAIN) -> dict[str, Any]:
    """Plain data for JSON. Modules are referred to by name. What ``view`` asks is for other programs to read."""
    memory, training, time = prediction.memory, prediction.training, prediction.time
    asked = {} if time is None else asked_cells(time, view)
    names = [row.name for row in prediction.report.modules]
    return {
        "format": FORMAT,
        "version": VERSION,
        "fits": prediction.fits,
        "gpu": gpu_json.encode_record(prediction.gpu),
        "autocast": prediction.autocast,
        "compiled": prediction.compiled,
        **({"quantized": True} if prediction._quantized else {}),
        "training": None if training is None else _encode_training(training),
        **({"parallel": _encode_parallel(prediction.parallel)} if prediction.parallel else {}),
        "remedies": [
            {"change": remedy.change, "peak": remedy.peak, "reserved": remedy.reserved, "fits": remedy.fits}
            for remedy in prediction.remedies
        ],
        "notes": list(prediction.notes),
        **({"asked": asked} if asked else {}),
        "time": None if time is None else time_json.encode(time, names),
        "memory": {
            "reserved": memory.reserved,
            "context": memory.context,
            "peak_phase": memory.peak_phase,
            "at_peak": [{"kind": kind, "bytes": size} for kind, size in memory.at_peak],
            **report_json.encode_memory(memory, names),
        },
        "report": report_json.encode(prediction.report),
    }


def _encode_training(training: Training) -> dict[str, Any]:
    checkpoint = training.checkpoint
    return {
        "optimizer": training.optimizer,
        "accumulate": training.accumulate,
        "checkpoint": list(checkpoint) if isinstance(checkpoint, tuple) else checkpoint,
        "master_weights": training.master_weights,
    }


def _encode_parallel(parallel: Parallel) -> dict[str, Any]:
    return {name: getattr(parallel, name) for name in (*_PARALLEL_SIZES, "shard", "network")}


def decode(data: Any) -> Prediction:
    """The inverse of ``encode``. Any other input gives an AnalysisError that names the field at fault."""
    document = open_document(data, FORMAT, VERSION)
    if document["report"].get("format") is None:
        raise document["report"].wrong("a report")
    counts = report_json.decode(document["report"].value)
    gpu = gpu_json.decode_record(document["gpu"])
    index = {row.name: at for at, row in enumerate(counts.modules)}
    compiled, time = document.get("compiled"), document.get("time")  # an earlier file has neither
    if time is not None and gpu.bandwidth is None:
        raise document["gpu"].damaged("has no bandwidth, without which there can be no time")
    prediction = Prediction(
        report=counts,
        gpu=gpu,
        memory=_memory(document["memory"], index),
        training=None if document["training"].value is None else _training(document["training"]),
        autocast=None if document["autocast"].value is None else document["autocast"].text(),
        remedies=tuple(map(_remedy, document["remedies"])),
        notes=tuple(note.text() for note in document["notes"]),
        compiled=compiled is not None and compiled.boolean(),
        parallel=_parallel(parallel) if (parallel := document.get("parallel")) else None,
        time=None if time is None else time_json.decode(time, index),
        _quantized=(quantized := document.get("quantized")) is not None and quantized.boolean(),
    )
    if prediction.time and prediction.parallel and prediction.time.gpus != prediction.parallel.gpus:
        raise document["time"].damaged("is for another number of GPUs than parallel gives")
    _check_verdict(document["fits"], prediction.memory.reserved, gpu)
    for item, remedy in zip(document["remedies"], prediction.remedies):
        _check_verdict(item["fits"], remedy.reserved, gpu)
    return prediction


def _memory(item: Field, index: dict[str, int]) -> GpuMemory:
    memory = GpuMemory(
        **vars(report_json.decode_memory(item, index, LOOP_PHASES)),
        reserved=item["reserved"].integer(),
        context=item["context"].integer(),
        peak_phase=item["peak_phase"].text(LOOP_PHASES),
        at_peak=tuple((part["kind"].text(HOLDERS), part["bytes"].integer()) for part in item["at_peak"]),
    )
    # A lost line or a rounded number leaves valid JSON behind; only the sums show it.
    held = sum(size for _, size in memory.at_peak)
    if held != memory.peak:
        raise item["peak"].damaged(f"is {memory.peak}, but at_peak adds up to {held}")
    if memory.reserved < memory.peak + memory.context:
        raise item["reserved"].wrong("at least the peak and the context together")
    return memory


def _training(item: Field) -> Training:
    optimizer, checkpoint = item["optimizer"], item["checkpoint"]
    options: dict[str, Any] = {
        "optimizer": None if optimizer.value is None else optimizer.text(),
        "accumulate": item["accumulate"].integer(),
        "checkpoint": checkpoint.value if isinstance(checkpoint.value, bool) else tuple(n.text() for n in checkpoint),
        "master_weights": item["master_weights"].boolean(),
    }
    try:
        return Training(**options)
    except AnalysisError as error:
        raise item.damaged(f"is not valid: {error}") from None


def _parallel(item: Field) -> Parallel:
    options: dict[str, Any] = {name: item[name].integer() for name in _PARALLEL_SIZES}
    options |= {
        "shard": None if item["shard"].value is None else item["shard"].text(),
        "network": item["network"].number(),
    }
    try:
        return Parallel(**options)
    except AnalysisError as error:
        raise item.damaged(f"is not valid: {error}") from None


def _remedy(item: Field) -> Remedy:
    return Remedy(item["change"].text(), item["peak"].integer(), item["reserved"].integer(), item["fits"].boolean())


def _check_verdict(fits: Field, reserved: int, gpu: Gpu) -> None:
    if fits.boolean() != (reserved <= gpu.memory):
        raise fits.damaged(f"does not follow from {reserved} bytes reserved on a GPU of {gpu.memory}")
