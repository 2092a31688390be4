"""What every rendering of an estimate says: whether it fits, what holds the memory, the setting and the caveats."""

from __future__ import annotations

from typing import NamedTuple

from analyzer.predict.gpu import Gpu
from analyzer.predict.records import Prediction
from analyzer.predict.training import Training
from analyzer.render.ranks import cluster_words, layout_words
from analyzer.render.sheet import Sheet
from analyzer.render.summary import unknown_sentence
from analyzer.render.units import format_bytes

CACHE, CONTEXT = "allocator's cache", "CUDA context"
CLOSE_PERCENT = 5  # of the GPU's memory; about what a prediction of reserved bytes may be off by
_COMPILED_MEMORY = "The memory of a compiled run is less certain than an eager one's, so leave a fifth of it spare."
_PHASES = {
    "forward": "the forward pass",
    "prefill": "the prefill",
    "decode": "decoding",
    "backward": "the backward pass",
    "recompute": "the recomputation for the backward pass",
    "optimizer": "the optimizer's step",
}


class Part(NamedTuple):
    """A share of the reserved memory. Those one level deeper that follow it add up to it."""

    name: str
    depth: int
    bytes: int


def is_close(reserved: int, gpu: Gpu) -> bool:
    return 100 * abs(reserved - gpu.memory) <= CLOSE_PERCENT * gpu.memory


def advice_on_room(prediction: Prediction) -> str:
    """For the largest size that fits, where it is close. The shares follow from the errors in docs/benchmarks.md."""
    share = "a fifth" if prediction.compiled and prediction.report.generation is None else "a tenth"
    return f"For a real run choose a smaller size that leaves {share} of the memory spare."


def verdict(prediction: Prediction) -> str:
    """The margin is in a unit of its own, so that a narrow one does not round to nothing."""
    gpu, reserved = prediction.gpu, prediction.memory.reserved
    margin = format_bytes(abs(gpu.memory - reserved)) if gpu.memory != reserved else "nothing"
    # Sizes that differ get the digits that show it, up to three decimals.
    for decimals in (1, 2, 3):
        needed, capacity = (format_bytes(size, decimals=decimals) for size in (reserved, gpu.memory))
        if needed != capacity:
            break
    parallel = prediction.parallel
    where, who = (f"{parallel.gpus:,} x {gpu.name}", "the fullest") if parallel else (gpu.name, "it")
    if prediction.fits:
        return f"Predicted to fit on {where}, with {margin} to spare: {who} needs {needed} of {capacity}."
    return f"Predicted not to fit on {where}, by {margin}: {who} needs {needed}, and there is {capacity}."


def findings(prediction: Prediction) -> list[str]:
    """The sentences that follow the verdict: whether it is close, where the peak is, and the size of a cache."""
    memory = prediction.memory
    close = f"That is close, within {CLOSE_PERCENT}% of the GPU's memory, so a real run may go either way."
    peak = f"The peak is in {_PHASES[memory.peak_phase]}{_place_of_peak(prediction)}."
    cache = [f"The KV cache or recurrent state ends at {format_bytes(memory.cache)}."] if memory.cache else []
    return [*([close] if is_close(memory.reserved, prediction.gpu) else []), peak, *cache]


def _place_of_peak(prediction: Prediction) -> str:
    memory = prediction.memory
    if memory.peak_phase == "optimizer" or len(prediction.report.modules) == 1:
        return ""
    if memory.peak_module:
        return f", in {memory.peak_module}"
    return f", in the model's own code outside its layers{', such as its loss' if prediction.training else ''}"


def parts(prediction: Prediction) -> list[Part]:
    """The reserved memory, and then what it is made of."""
    memory = prediction.memory
    return [
        Part("reserved, as in nvidia-smi", 0, memory.reserved),
        Part("allocated at the peak", 1, memory.peak),
        *(Part(kind, 2, size) for kind, size in memory.at_peak if size),
        Part(CACHE, 1, memory.reserved - memory.peak - memory.context),
        Part(CONTEXT, 1, memory.context),
    ]


def setting(prediction: Prediction) -> str:
    choices = ["inference"] if prediction.training is None else _training_choices(prediction.training)
    if prediction.autocast:
        choices.append(f"autocast to {prediction.autocast}")
    if prediction.compiled:
        choices.append("compiled with torch.compile")
    if parallel := prediction.parallel:
        choices += [layout_words(parallel, trains=prediction.training is not None), cluster_words(parallel)]
    return f"Setting: {'; '.join(choices)}."


def _training_choices(training: Training) -> list[str]:
    choices = [f"training with {training.optimizer}" if training.optimizer else "forward and backward, no optimizer"]
    if training.accumulate > 1:
        choices.append(f"{training.accumulate} such micro-batches a step")
    if training.checkpoint:
        named = training.checkpoint if isinstance(training.checkpoint, tuple) else ("the repeated blocks",)
        choices.append(f"checkpointing of {', '.join(map(str, named))}")
    if training.master_weights:
        choices.append("master weights")
    return choices


def remedy_sheet(prediction: Prediction) -> Sheet:
    """Each change, with the memory that the run would reserve with it."""
    gpu = prediction.gpu
    rows = [[item.change, format_bytes(item.reserved), _outcome(item.reserved, gpu)] for item in prediction.remedies]
    return Sheet(["Remedy", "Predicted need", "Would fit"], rows, "lrl")


def _outcome(reserved: int, gpu: Gpu) -> str:
    close = " (close)" if is_close(reserved, gpu) else ""
    margin = format_bytes(abs(gpu.memory - reserved))
    return f"yes, {margin} spare{close}" if reserved <= gpu.memory else f"no, {margin} over{close}"


def no_remedy_sentence(prediction: Prediction) -> str:
    """Empty unless the run does not fit and no remedy changes that."""
    gpu = prediction.gpu
    if prediction.fits or any(remedy.reserved <= gpu.memory for remedy in prediction.remedies):
        return ""
    if prediction.parallel and prediction.training:
        return "For the ways to train on these GPUs that do fit, or the fewest GPUs that would do, use plan."
    if prediction.remedies:
        return f"None of these remedies would make it fit on {gpu.name}. {_untried(prediction)}"
    return f"No remedy was found for this run. {_untried(prediction)}"


def _untried(prediction: Prediction) -> str:
    """The larger changes that the run does not have already, and that bear on what it lacks."""
    memory, report, gpu = prediction.memory, prediction.report, prediction.gpu
    lacking = min([memory.reserved, *(remedy.reserved for remedy in prediction.remedies)]) - gpu.memory
    for_weights = memory.params + memory.gradients + memory.optimizer
    trains_most = prediction.training is not None and 2 * report.trainable_params > report.params
    changes = []
    if for_weights >= lacking and trains_most:
        changes.append("LoRA (--lora)")
    if for_weights >= lacking and not _is_quantized(prediction):
        changes.append(f"{'LoRA on ' if trains_most else ''}quantized weights (--quantize)")
    if for_weights + memory.context < gpu.memory:
        changes.append("a smaller input")
    changes.append("more GPUs (see plan)" if prediction.training else "more GPUs (--tp or --pp)")
    return f"Not tried: {', '.join(changes)}."


def _is_quantized(prediction: Prediction) -> bool:
    """An older file does not say. Under two bytes for each parameter shows it too."""
    gpus = prediction.parallel.gpus if prediction.parallel else prediction.report.world_size
    return prediction._quantized or gpus * prediction.memory.params < 2 * prediction.report.params


def estimate_caveats(prediction: Prediction) -> list[str]:
    """What a reader must know before relying on the verdict."""
    report = prediction.report
    unknown = [f"{unknown_sentence(report)} The prediction lacks any memory used inside them."]
    return [
        "Not modelled: cuDNN's workspace, and memory that other processes hold on the GPU.",
        *([_COMPILED_MEMORY] if prediction.compiled and report.generation is None else []),
        *(unknown if report.unknown else []),
        *(f"Note: {note}" for note in prediction.notes),
    ]
