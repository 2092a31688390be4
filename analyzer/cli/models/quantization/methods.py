"""Which weights each method of quantization takes, and in which format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from analyzer.cli.models.quantization.fields import Fields
from analyzer.cli.models.quantization.formats import Blockwise, Format
from analyzer.cli.models.quantization.layers import Weight, is_listed, unwrapped
from analyzer.cli.schemes import split_scheme

_BITS = (2, 3, 4, 5, 6, 7, 8)
_FLOATS = ("float32", "float16", "bfloat16")
_MXFP4 = Format(4, 32, scale_bits=8)
_NVFP4 = Format(4, 16, scale_bits=8, other_bytes=4)
_BITSANDBYTES = "bitsandbytes"


class Method(NamedTuple):
    name: str
    format_of: Callable[[Weight], Format | None]  # None for a weight that stays as it is
    left_out: str = ""  # what else the config quantizes


class UnknownMethod(Exception):
    """Its text names the method."""


def method_of_config(config: Any) -> Method | None:
    """None if the config asks for the weights to be unpacked as they are loaded."""
    fields = Fields(config)
    name = fields.text("quant_method")
    if fields.flag("load_in_4bit") or fields.flag("load_in_8bit"):  # early checkpoints have no quant_method
        name = _BITSANDBYTES
    if name not in _READERS:
        raise UnknownMethod(name or "quantized")
    return None if fields.flag("dequantize") else _READERS[name](fields)


def method_of_scheme(scheme: str, weights: Sequence[Weight]) -> Method:
    """For any scheme of ``--quantize`` but none. Those of a library are as its config's defaults have them."""
    name, group = split_scheme(scheme)
    if name in ("awq", "gptq"):
        return _READERS[name](Fields({"bits": 4, "group_size": group}))
    if name == "fp8":
        return _fp8(Fields({"weight_block_size": [group or 128] * 2}))
    if name == "llm-int8":
        return _bitsandbytes(Fields({"load_in_8bit": True}))
    if name.startswith("nf4"):
        return _of_linear_layers(Blockwise(4, group or 64, twice=name == "nf4-double"), None)
    if name == "mxfp4" and any(weight.is_stacked for weight in weights):
        return _mxfp4(Fields({}))
    formats = {
        "int8": Format(8, group),
        "int4": Format(4, group or 128, zero_bits=16),  # the layout of torch's own 4-bit product
        "mxfp4": _MXFP4,
        "nvfp4": replace(_NVFP4, compute="float4"),
    }
    return Method(name, lambda weight: None if weight.is_head else formats[name])


def _unless_skipped(stored: Format, skipped: Sequence[str]) -> Callable[[Weight], Format | None]:
    return lambda weight: None if weight.is_head or is_listed(weight, skipped) else stored


def _awq(fields: Fields) -> Method:
    """Only the blocks of the language model are calibrated, so the rest stays whether the config lists it or not."""
    bits = fields.one_of("w_bit" if "w_bit" in fields.values else "bits", _BITS, 4)
    group = fields.group("q_group_size" if "q_group_size" in fields.values else "group_size", 128)
    stored = Format(bits, group, zero_bits=bits if fields.flag("zero_point", True) else 0)
    format_of = _unless_skipped(stored, fields.names("modules_to_not_convert"))
    return Method("AWQ", lambda weight: format_of(weight) if weight.is_in_block else None)


def _gptq(fields: Fields) -> Method:
    """Zero points and g_idx are stored even where the weights are symmetric and in order."""

    def stored(given: Fields, bits: int | None, group: int) -> Format:
        bits = given.one_of("bits", _BITS, bits)
        return Format(bits, given.group("group_size", group), zero_bits=bits, bytes_per_input=4)

    usual, dynamic = stored(fields, None, 128), fields.part("dynamic")
    only, has_head = fields.names("modules_in_block_to_quantize"), fields.flag("lm_head")
    skipped = fields.names("modules_to_not_convert")
    exceptions = [  # GPTQModel's: "-:PATTERN" leaves layers out, and "+:PATTERN" gives them other settings
        (
            fields.pattern("dynamic", key[2:] if key[:2] in ("-:", "+:") else key),
            None if key.startswith("-:") else stored(dynamic.part(key), usual.bits, usual.group or -1),
        )
        for key in dynamic.values
    ]

    def format_of(weight: Weight) -> Format | None:
        is_taken = weight.is_in_block and (not only or is_listed(weight, only))
        if not (has_head if weight.is_head else is_taken) or is_listed(weight, skipped):
            return None
        return next((found for pattern, found in exceptions if any(map(pattern.match, weight.names))), usual)

    return Method("GPTQ", format_of)


def _bitsandbytes(fields: Fields) -> Method:
    skipped = None if fields.get("llm_int8_skip_modules") is None else fields.names("llm_int8_skip_modules")
    four, eight = (fields.flag(f"load_in_{n}bit") or fields.flag(f"_load_in_{n}bit") for n in (4, 8))
    if four == eight:
        fields.refuse("load_in_4bit", "true, unless load_in_8bit is")
    if eight and fields.flag("llm_int8_has_fp16_weight"):
        raise UnknownMethod("bitsandbytes' trainable 8-bit")
    if eight:
        return _of_linear_layers(Format(8, scale_bits=32, compute="int8"), skipped)
    compute = fields.one_of("bnb_4bit_compute_dtype", _FLOATS, "float32")
    return _of_linear_layers(Blockwise(4, 64, compute=compute, twice=fields.flag("bnb_4bit_use_double_quant")), skipped)


def _of_linear_layers(stored: Format, skipped: Sequence[str] | None) -> Method:
    """bitsandbytes has no layer for stacked experts. A list of layers to skip takes the place of the usual one."""

    def format_of(weight: Weight) -> Format | None:
        is_skipped = weight.is_head if skipped is None else is_listed(weight, skipped)
        return None if is_skipped or weight.is_stacked else stored

    return Method(_BITSANDBYTES, format_of)


def _fp8(fields: Fields) -> Method:
    """A block size that is null means one scale for the matrix, and one that is missing means 128 x 128."""
    is_per_tensor = fields.values.get("weight_block_size", ()) is None
    rows, group = (None, None) if is_per_tensor else fields.block("weight_block_size", (128, 128))
    scale_bits = 8 if fields.text("scale_fmt") == "ue8m0" else 32
    is_static = fields.one_of("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    stored = Format(8, group, rows, 32 if is_per_tensor else scale_bits, other_bytes=4 * is_static, compute="float8")
    experts = stored
    if fields.one_of("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4":
        experts = replace(stored, bits=4, group=32, rows=1, scale_bits=scale_bits)
    format_of = _unless_skipped(stored, fields.names("modules_to_not_convert") or fields.names("ignored_layers"))
    return Method(
        "FP8",
        lambda weight: format_of(weight) and (experts if weight.is_stacked else stored),
        "embeddings" if fields.names("modules_to_convert") else "",
    )


def _fbgemm_fp8(fields: Fields) -> Method:
    stored = Format(8, scale_bits=32, other_bytes=4, compute="float8")
    return Method("FP8", _unless_skipped(stored, fields.names("modules_to_not_convert")))


def _mxfp4(fields: Fields) -> Method:
    format_of = _unless_skipped(_MXFP4, fields.names("modules_to_not_convert"))
    return Method("MXFP4", lambda weight: format_of(weight) if weight.is_stacked else None)


def _compressed_tensors(fields: Fields) -> Method:
    sparse = fields.part("sparsity_config").text("format", "dense")
    layout = fields.text("format")
    if sparse != "dense" or layout in ("dense", "marlin-24") or not fields.get("config_groups"):
        raise UnknownMethod(f"compressed-tensors' {layout if sparse == 'dense' else sparse}".rstrip())
    listed, is_ignored = fields.part("config_groups"), _targets(fields, "ignore")
    groups = [listed.part(key) for key in listed.values]
    # A group that names layers comes before one that names their class.
    groups.sort(key=lambda group: "Linear" in group.names("targets"))
    rules = [(_targets(group, "targets"), _compressed_format(group)) for group in groups if group.get("weights")]

    def format_of(weight: Weight) -> Format | None:
        return None if is_ignored(weight) else next((found for takes, found in rules if takes(weight)), None)

    others = {
        "cache": fields.get("kv_cache_scheme"),
        "embeddings": any("Embedding" in group.names("targets") for group in groups),
    }
    return Method("compressed-tensors", format_of, " and ".join(name for name, given in others.items() if given))


def _targets(fields: Fields, key: str) -> Callable[[Weight], bool]:
    """Each entry is a class, a module's whole name, or a pattern after "re:"."""
    entries = fields.names(key)
    patterns = [fields.pattern(key, entry[3:]) for entry in entries if entry.startswith("re:")]
    whole = set(map(unwrapped, entries))

    def takes(weight: Weight) -> bool:
        names = [*weight.names, *map(unwrapped, weight.names)]
        return "Linear" in whole or any(name in whole or any(p.match(name) for p in patterns) for name in names)

    return takes


def _compressed_format(group: Fields) -> Format:
    weights, activations = group.part("weights"), group.part("input_activations")
    bits, kind = weights.one_of("num_bits", (1, *_BITS), 8), weights.one_of("type", ("int", "float"), "int")
    usual = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.one_of("strategy", ("tensor", "channel", "group", "tensor_group", "block"), usual)
    stored = Format(bits, zero_bits=0 if weights.flag("symmetric", True) else bits)
    if strategy == "tensor":
        stored = replace(stored, rows=None)
    elif strategy == "block":
        rows, inputs = weights.block("block_structure")
        stored = replace(stored, group=inputs, rows=rows)
    elif strategy != "channel":
        has_order = weights.get("actorder") in ("group", "dynamic", True)
        stored = replace(stored, group=weights.group("group_size"), bytes_per_input=4 * has_order)
        if kind == "float":  # MXFP4, MXFP8 and NVFP4 have scales of a byte
            is_small = bits == 4 or "8" in weights.text("scale_dtype")
            stored = replace(stored, scale_bits=8 if is_small else 16, other_bytes=4 * (strategy == "tensor_group"))
    compute = f"{activations.text('type', 'int')}{activations.get('num_bits', 8)}" if activations.values else ""
    return replace(stored, compute=compute if compute in ("int8", "float8", "float4") else "")


_READERS: dict[str, Callable[[Fields], Method]] = {
    "awq": _awq,
    "gptq": _gptq,
    _BITSANDBYTES: _bitsandbytes,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
