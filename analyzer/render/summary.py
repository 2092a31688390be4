"""What every rendering of a report says besides its rows: the title, the headline, the memory and the caveats."""

from __future__ import annotations

from itertools import groupby

from analyzer.analysis.counts import Counts, figures_that_differ
from analyzer.analysis.pricing import describe_unknown
from analyzer.graph import PHASES, STAGES, Generation
from analyzer.render.units import format_bytes

LABELS = {"macs": "MACs", "flops": "FLOPs", "fvcore": "fvcore count", "thop": "thop count"}
FIGURES = {"effective_macs": "Effective MACs", "active_params": "Active params"}  # shown if not the plain ones
_MODES = {"train": "train mode", "eval": "eval mode", "mixed": "partly in train mode", "exported": "as exported"}
_INPUTS_NAMED = 4


def phases_of(counts: Counts) -> tuple[str, ...]:
    """The phases of a training step, or nothing for a forward pass alone."""
    seen = {entry.phase for entry in counts.entries} | {moment.phase for moment in counts.memory.timeline}
    if seen <= {"forward"} and not counts.memory.gradients:
        return ()
    return PHASES if "recompute" in seen else PHASES[:2]


def parts_of(counts: Counts) -> tuple[str, ...]:
    """What the work is shown split into: the phases of a training step, or else the stages of generation."""
    return phases_of(counts) or (STAGES if counts.generation else ())


def title(counts: Counts) -> str:
    """The model's name, what was counted, the mode and the device that was assumed. An older report has no mode."""
    name = f"{counts.model_name}: " if counts.model_name not in ("", counts.modules[0].kind) else ""
    mode = f"; {_MODES[counts.mode]}, {counts.memory.device}" if counts.mode else ""
    rank = "" if counts.rank is None else f"; counts and memory of rank {counts.rank} of {counts.world_size}"
    return name + subject(counts) + mode + rank


def subject(counts: Counts) -> str:
    """The model's class, what was counted, and on which inputs."""
    runs = [(name, len(list(run))) for name, run in groupby(f"{s.dtype}{list(s.shape)}" for s in counts.inputs)]
    named = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in runs[:_INPUTS_NAMED])
    more = sum(n for _, n in runs[_INPUTS_NAMED:])
    step = "training step" if phases_of(counts) else "forward pass"
    step = _generated(counts.generation) if counts.generation else step
    return f"{counts.modules[0].kind}, {step}" + (named and f" on {named}") + (f" and {more} more" if more else "")


def _generated(generation: Generation) -> str:
    tokens = f"{generation.new_tokens:,} token{'' if generation.new_tokens == 1 else 's'}"
    each = f" for each of {generation.sequences:,} sequences" if generation.sequences > 1 else ""
    return f"generating {tokens}{each}"


def headline(counts: Counts, convention: str) -> list[tuple[str, int]]:
    """MACs and FLOPs always, so that neither is taken for the other; then the chosen count and the parameters."""
    facts = [(LABELS[metric], counts.total(metric)) for metric in dict.fromkeys(("macs", "flops", convention))]
    figures = {metric: (FIGURES[metric], counts.total(metric)) for metric in figures_that_differ(counts)}
    facts += [figures["effective_macs"]] if "effective_macs" in figures else []
    facts += _stages(counts, counts.generation, convention) if counts.generation else []
    facts += [("Comm bytes", sent)] if (sent := counts.total("comm_bytes")) else []
    facts.append(("Params", counts.params))
    facts += [figures["active_params"]] if "active_params" in figures else []
    if counts.trainable_params != counts.params or phases_of(counts):
        facts.append(("Trainable", counts.trainable_params))
    return facts


def _stages(counts: Counts, generation: Generation, metric: str) -> list[tuple[str, int]]:
    facts = [(f"{stage.capitalize()} {LABELS[metric]}", counts.total(metric, phase=stage)) for stage in STAGES]
    decoded = generation.sequences * (generation.new_tokens - 1)  # the first token comes from the prefill
    if decoded > 0:
        facts.append((f"{facts[-1][0]} per token", (facts[-1][1] + decoded // 2) // decoded))
    return facts


def memory_parts(counts: Counts) -> list[tuple[str, int]]:
    """The kinds of storage that take any room. They are not all alive at once, so they do not add up to the peak."""
    memory = counts.memory
    in_buffers, in_inputs, in_outputs = memory.cache_overlap
    parts = {
        "parameters": memory.params,
        "buffers": memory.buffers - in_buffers,
        "inputs": memory.inputs - in_inputs,
        "outputs": memory.outputs - in_outputs,
        "cache": memory.cache,
        "saved for backward": memory.saved,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
    }
    return [(name, size) for name, size in parts.items() if size]


def memory_sentences(counts: Counts) -> list[str]:
    memory = counts.memory
    peak = f"Peak memory {format_bytes(memory.peak)}, in {memory.peak_module or 'the root module'}"
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in memory_parts(counts))
    sizes = [f"{parts[0].upper()}{parts[1:]}."] if parts else []
    return [f"{peak}, with {memory.device} kernels.", *sizes, left_out_sentence(counts)]


def cache_sentences(counts: Counts) -> list[str]:
    """For a rendering that leaves out the rest of the memory."""
    return [f"The KV cache or recurrent state is {format_bytes(cache)}."] if (cache := counts.memory.cache) else []


def rank_sentences(counts: Counts) -> list[str]:
    """For a model that is spread over processes: whose figures these are, and the collectives with their groups."""
    sums: dict[tuple[str, int], tuple[int, int]] = {}
    for _, _, operator, group_size, calls, nbytes in counts.collectives:
        before = sums.get((operator, group_size), (0, 0))
        sums[operator, group_size] = before[0] + calls, before[1] + nbytes
    parts = [
        f"{calls:,} {operator}{f' among {size:,} ranks' if size else ''}, {format_bytes(nbytes)}"
        for (operator, size), (calls, nbytes) in sums.items()
    ]
    whose = (
        [] if counts.rank is None else ["Params count each sharded weight whole; all other figures are this rank's."]
    )
    return whose + ([f"Collectives, by the size of their whole tensors: {'; '.join(parts)}."] if parts else [])


def left_out_sentence(counts: Counts) -> str:
    """Keeps the peak of one pass from being taken for what a GPU must have."""
    loop = "gradient accumulation, the optimizer's step, " if phases_of(counts) else ""
    return f"Left out: {loop}allocator cache, CUDA context; see estimate."


def unknown_sentence(counts: Counts) -> str:
    """Names each operator that has no handle, with its modules."""
    return describe_unknown((item.operator, counts.modules[item.module].name, item.calls) for item in counts.unknown)


def caveats(counts: Counts) -> list[str]:
    """What a reader must know before quoting a number."""
    unknown = [unknown_sentence(counts)] if counts.unknown else []
    return [*rank_sentences(counts), *unknown, *(f"Note: {note}" for note in counts.notes)]
