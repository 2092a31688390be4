"""What an estimate has to say beside its figures: where the real loop will differ from the one that was modelled."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import nn

from analyzer.graph import Graph
from analyzer.notes import Note, NoteKind
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop_time import kernels_on_host
from analyzer.predict.optimizers import master_copies
from analyzer.predict.speed.chip import Chip, chip_of, has_rates
from analyzer.predict.speed.quantized import QuantizedProduct, Way, quantized_product
from analyzer.predict.times import Time
from analyzer.predict.training import Training
from analyzer.trace import Job
from analyzer.trace.standins.shape_rules import RECURRENT
from analyzer.trace.tensors import is_wrapper
from analyzer.trace.torch_internals.dtensor import local_part
from analyzer.trace.torch_internals.objects import is_compiled, parameters_of
from analyzer.trace.weights.bitsandbytes import is_bitsandbytes
from analyzer.trace.weights.quantized import packings_of
from handles import Cost, Op
from handles.names import operator_key
from handles.traffic import bytes_moved

_MUCH_ATTENTION, _MUCH_HOST_WORK = 0.2, 0.05  # of the time
_HOST_FLOPS, _HOST_BANDWIDTH = 1e11, 1e10  # of a usual processor; they only decide whether its work gets a note
# A time with one of these notes is unlike any that was measured, for this reason.
_NOT_MEASURED = {
    NoteKind.NO_BFLOAT16: "bfloat16 is emulated",
    NoteKind.PARTLY_COMPILED: "a compiled part is timed as eager",
    NoteKind.TIMED_AS_PLAIN_WEIGHTS: "weights in a tensor subclass are timed as plain ones",
    NoteKind.QUANTIZED_KERNELS: "quantized weights were measured only in compiled decoding on an A100",
    NoteKind.BLOCK_MASK: "flex attention was not measured",
    NoteKind.WORK_ON_HOST: "work on the CPU is left out",
}


def notes_on_loop(job: Job, graph: Graph, gpu: Gpu, training: Training | None, compiled: bool) -> Iterator[Note]:
    if not has_rates(gpu):
        yield Note(NoteKind.NO_RATES, detail=gpu.name)
    elif ways := _ways_to_multiply(graph, chip_of(gpu)):
        yield Note(NoteKind.QUANTIZED_KERNELS, detail=", or ".join(ways))
    if training is not None and graph.mode == "eval":
        yield Note(NoteKind.TRAINED_IN_EVAL_MODE)
    if training is not None and training.master_weights and not master_copies(graph.lifetimes.trained):
        yield Note(NoteKind.NO_MASTER_WEIGHTS)
    if any(node.op.name in RECURRENT for node in graph.nodes):
        yield Note(NoteKind.CUDNN_RECURRENT)
    if gpu.capability < (8, 0) and any(spec.dtype == "bfloat16" for node in graph.nodes for spec in node.op.inputs):
        yield Note(NoteKind.NO_BFLOAT16, detail=gpu.name)
    if not compiled and (parts := [index for index, module in enumerate(_modules(job)) if is_compiled(module)]):
        yield Note(NoteKind.PARTLY_COMPILED, parts[0])


def notes_on_time(job: Job, graph: Graph, time: Time, cost_of: Callable[[Op], Cost | None]) -> Iterator[Note]:
    ops = {kernel.op for node in graph.lifetimes.nodes for kernel in node.kernels}
    ms = sum(entry.ms for entry in time.entries if entry.operator == "scaled_dot_product_attention")
    if ms > _MUCH_ATTENTION * time.ms and any(op.args.get("attn_bias") is not None for op in ops):
        yield Note(NoteKind.MASKED_ATTENTION, detail=f"{ms / time.ms:.0%}")
    if any(op.name == "higher_order::flex_attention" for op in ops):
        yield Note(NoteKind.BLOCK_MASK)
    wrapped = (weight for weight in _weights(job) if is_wrapper(local_part(weight)))
    if wrapper := next((type(weight) for weight in wrapped if not packings_of([weight])), None):
        yield Note(NoteKind.TIMED_AS_PLAIN_WEIGHTS, detail=wrapper.__name__)
    on_host = [(_ms_on_host(kernel.op, cost_of), node) for node, kernel in kernels_on_host(graph.lifetimes)]
    if sum(ms for ms, _ in on_host) > _MUCH_HOST_WORK * time.ms:
        _, node = max(on_host, key=lambda pair: pair[0])
        yield Note(NoteKind.WORK_ON_HOST, graph.calls[node.call].module, operator_key(node.op.name))


def why_unlike_measured(job: Job, graph: Graph, notes: list[Note]) -> Iterator[str]:
    """More clauses for ``Time.extrapolated``: those that follow from the model, and not from its kernels' sizes."""
    yield from (_NOT_MEASURED[note.kind] for note in notes if note.kind in _NOT_MEASURED)
    if any(is_bitsandbytes(type(weight)) for weight in _weights(job)):
        yield "no model with bitsandbytes' layers was measured"
    kernels = (kernel.op for node in graph.lifetimes.nodes for kernel in node.kernels)
    ranks = {len(op.args["weight"].shape) - 2 for op in kernels if op.name.endswith("convolution")}
    yield from (f"no {rank}-D convolution was measured" for rank in sorted(ranks - {2}))


def has_quantized_weights(job: Job) -> bool:
    weights = list(_weights(job))
    return any(is_bitsandbytes(type(weight)) for weight in weights) or bool(packings_of(weights))


def _ways_to_multiply(graph: Graph, chip: Chip) -> list[str]:
    """What the time assumes of the products with quantized weights, each way once."""
    kernels = {kernel.op: kernel for node in graph.lifetimes.nodes for kernel in node.kernels}
    products = filter(None, map(quantized_product, kernels.values()))
    return list(dict.fromkeys(_worded(product, chip) for product in products))


def _worded(product: QuantizedProduct, chip: Chip) -> str:
    way, packing = product.way(chip), product.weight.packing
    if way is Way.NARROW:
        return f"multiplied in {packing.compute}, with the activations quantized before each product"
    if packing.narrows_activations:
        return f"unpacked inside each product, since this GPU has no {packing.compute} products"
    dtype = f" to {packing.compute}" if packing.compute else ""
    if way is Way.FUSED:
        return f"unpacked{dtype} inside each product, which reads only their stored bytes"
    rows = f" of over {packing.fused_rows:,} rows" if packing.fused_rows else " of the backward pass"
    return f"unpacked{dtype} into a temporary before each product{rows}"


def _modules(job: Job) -> list[nn.Module]:
    """An exported program has none."""
    return job.tree.objects if isinstance(job.model, nn.Module) else []


def _weights(job: Job) -> Iterator[nn.Parameter]:
    return (weight for module in _modules(job) for _, weight in parameters_of(module).items() if weight is not None)


def _ms_on_host(op: Op, cost_of: Callable[[Op], Cost | None]) -> float:
    cost = cost_of(op)
    return 1e3 * max((cost.flops if cost else 0) / _HOST_FLOPS, bytes_moved(op) / _HOST_BANDWIDTH)
