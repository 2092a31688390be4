"""Single kernels and layers that others have timed."""

import ast
import json
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from analyzer import Training
from analyzer.predict.catalog import GPUS, find_gpu
from analyzer.predict.speed.attention import Attention, attention
from analyzer.predict.speed.chip import chip_of
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.products import product
from benchmarks.prediction.runs import Run, neusight_gpu, rows_of

_SYSTEMS = {"a100_sxm": "a100-80gb", "h100_sxm": "h100", "h200_sxm": "h200", "b200_sxm": "b200", "l40s": "l40s"}
_GEMM_UNITS = {"bfloat16": ("bfloat16", 2), "fp8": ("float8", 1), "nvfp4": ("float4", 0.5)}  # and an operand's bytes
_SHORTEST_MS = 0.1  # for a time that has the host's launch in it
# aiconfigurator times short bursts, in which an H100's large products reach 870 TFLOP/s. It sustains about 795.
_BURST = 1.1
_SMALL_BYTES, _LARGEST_L2 = 2**20, 2**27
_EVERY = 4  # of the rows that have to be traced, since the tables are far larger than the fit needs


class Timed(NamedTuple):
    """A row whose demands follow from its sizes, with no trace."""

    source: str
    gpu: str
    demands: tuple
    ms: float


def read_kernels(folder):
    return [
        *_products(folder / "aiconfigurator" / "gemm.csv"),
        *_attention(folder / "aiconfigurator" / "context_attention.csv", decodes=False),
        *_attention(folder / "aiconfigurator" / "generation_attention.csv", decodes=True),
        *_float32_products(folder / "neusight"),
    ]


def _products(path):
    for row in rows_of(path)[::2]:
        gpu, (unit, size) = _SYSTEMS[row["system"]], _GEMM_UNITS[row["gemm_dtype"]]
        m, n, k = (int(row[name]) for name in "mnk")
        nbytes = (m * k + n * k) * size + m * n * 2
        chip = chip_of(GPUS[gpu])
        demands = [_in_a_burst(product(1, m, n, k, unit, nbytes, chip, aligned=not (n % 8 or k % 8)))]
        if unit != "bfloat16":  # the engine quantizes the activations first
            demands.append(Demand("element-wise", m * k * (2 + size), m * k))
        if not _SMALL_BYTES < nbytes < _l2_bytes(gpu):  # in a loop over one product, these stay in the cache
            yield Timed(f"{unit} products", gpu, tuple(demands), float(row["latency_ms"]))


def _in_a_burst(demand):
    return demand._replace(padded_flops=demand.padded_flops / _BURST)


def _l2_bytes(gpu):
    return GPUS[gpu].l2_cache or _LARGEST_L2


def _attention(path, decodes):
    """Rows with a window, an 8-bit cache or a Triton kernel have no counterpart in torch."""
    for row in rows_of(path):
        has_window = float(row["window_size"] or 0) > 0
        if has_window or row["kv_cache_dtype"] != "bfloat16" or "triton" in row["kernel_source"]:
            continue
        names = "batch_size", "isl", "step", "num_heads", "num_key_value_heads", "head_dim"
        batch, length, step, heads, key_heads, width = (int(row[name]) for name in names)
        gpu, queries, keys = _SYSTEMS[row["system"]], 1 if decodes else length, length + step
        sizes = (batch * key_heads, heads // key_heads) if decodes else (batch * heads, queries)
        nbytes = 2 * 2 * batch * width * (heads * queries + key_heads * keys)
        shape = Attention(*sizes, keys, (width, width), not decodes, "bfloat16")
        demand = _in_a_burst(attention("flash attention", shape, nbytes, chip_of(GPUS[gpu])))
        if float(row["latency_ms"]) > (2 if decodes else 5) * _SHORTEST_MS:  # the engine's own kernels are in these
            yield Timed("decoding" if decodes else "attention", gpu, (demand,), float(row["latency_ms"]))


def _float32_products(folder):
    for row in (*rows_of(folder / "op_linear.csv"), *rows_of(folder / "op_bmm.csv")):
        gpu, (batch, m, k, n) = neusight_gpu(row["gpu"]), (int(row[name]) for name in "BMNK")
        batch, m = (1, batch * m) if row["op"] == "linear" else (batch, m)
        demand = product(batch, m, n, k, "float32", 4 * batch * (m * k + k * n + m * n), chip_of(GPUS[gpu]))
        if float(row["latency_ms"]) > _SHORTEST_MS:
            yield Timed("float32 products", gpu, (demand,), float(row["latency_ms"]))


def _rms_norm(x, weight):
    """As transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _row_of_weights(x):
    return x.new_empty(x.shape[1])


_LAYERS = {
    **{name: getattr(torch, name) for name in ("add", "mul", "div", "relu", "tanh")},
    **{f"{name}u": lambda x, name=name: getattr(torch, name)(x, 3.0) for name in ("add", "mul", "div")},
    "gelu": F.gelu,
    "ln": lambda x: F.layer_norm(x, x.shape[-1:], _row_of_weights(x), _row_of_weights(x)),
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x: _rms_norm(x, _row_of_weights(x)),
    "group_norm": lambda x, groups: F.group_norm(x, groups, _row_of_weights(x), _row_of_weights(x)),
    "cross_entropy": lambda x: F.cross_entropy(x, x.new_empty(len(x), dtype=torch.int64)),
    "conv": lambda x, weight, *options: F.conv2d(x, weight, x.new_empty(len(weight)), *options),
}


class Layer(NamedTuple):
    name: str
    shapes: tuple
    dtype: str = "float32"
    options: tuple = ()
    trains: bool = False

    tf32 = frozenset()

    @property
    def training(self):
        return Training(None) if self.trains else None

    def arguments(self):
        model, dtype = nn.Module(), getattr(torch, self.dtype)
        model.forward = lambda *tensors: _LAYERS[self.name](*tensors, *self.options)
        inputs = tuple(torch.empty(s, dtype=dtype, device="meta", requires_grad=self.trains) for s in self.shapes)
        return {"model": model, "inputs": inputs}


def read_layers(folder):
    runs = [*_neusight_layers(folder / "neusight"), *_liger_layers(folder / "liger" / "torch_layers.csv")]
    return [run for run in runs if run.ms > _SHORTEST_MS]


def _neusight_layers(folder):
    tables = [rows_of(folder / f"op_{name}.csv") for name in ("elem", "ln", "softmax", "conv")]
    for row in (*tables[0][::_EVERY], *tables[1], *tables[2]):
        if row["op"] in _LAYERS:
            shapes = ((int(row["B"]), int(row["H"])),) * (2 if row["op"] in ("add", "mul", "div") else 1)
            yield _run("layers", neusight_gpu(row["gpu"]), Layer(row["op"], shapes), row["latency_ms"])
    for row in tables[3][::_EVERY]:
        names = "batch", "c_in", "c_out", "kernel", "size", "stride", "padding"
        batch, channels, filters, window, size, *options = (int(row[name]) for name in names)
        shapes = (batch, channels, size, size), (filters, channels, window, window)
        layer = Layer("conv", shapes, options=tuple(options))
        yield _run("convolutions", neusight_gpu(row["gpu"]), layer, row["latency_ms"])


def _liger_layers(path):
    for row in rows_of(path):
        name, mode = row["kernel_name"].replace("layer_norm", "ln"), row["kernel_operation_mode"]
        trains = (name, mode) == ("cross_entropy", "full")  # any other backward pass starts from a gradient
        if row["metric_name"] != "speed" or name not in _LAYERS or not (mode == "forward" or trains):
            continue
        size, given = ast.literal_eval(row["x_value"]), json.loads(row["extra_benchmark_config_str"])
        shape, options = (given.get("M") or given["B"] * given["T"], size), ()
        if name == "group_norm":
            shape, options = (*shape, given["H"]), (size // given["channels_per_group"],)
        layer = Layer(name, (shape,), given.get("dtype", "float32").removeprefix("torch."), options, trains)
        yield _run("Liger's layers", find_gpu(row["gpu_name"]).name, layer, row["y_value_50"])


def _run(source, gpu, layer, ms):
    return Run(source, "layer", layer.name, gpu, layer, float(ms))
