"""The options that say which model to build and what to feed it."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from analyzer.cli.limits import check_counts, check_size
from analyzer.cli.schemes import SCHEMES, parse_scheme
from analyzer.cli.settings import Setting, parse_setting
from analyzer.cli.shapes import (
    FLOAT_DTYPES,
    InputSpec,
    parse_dtype,
    parse_input,
    parse_limit,
    parse_resolution,
    parse_seconds,
    parse_whole,
)
from analyzer.errors import AnalysisError
from analyzer.predict.gpu import Gpu
from handles.records import CONVENTIONS

MODEL_HELP = (
    "a torchvision name, timm:NAME, hf:ID (or a folder or config.json, of transformers or diffusers), file.py:factory, "
    "package.module:factory, a TorchScript file, a .pt2, or a saved .json"
)
SIZES = ("batch", "seq", "past", "resolution")
WORKLOAD_SIZES = ("generate", "steps", "images", "seconds", "frames")  # only the sources that say so take these
LARGEST = "max"  # in place of one of the following sizes, each with its least value and its help
SEARCHABLE = {
    "batch": (1, "the batch size (default: 1)"),
    "seq": (1, "the number of text tokens (default: 128)"),
    "generate": (1, "a whole answer: the prompt of --seq tokens, and then N new ones"),
    "past": (0, "one decoding step over a cache of N tokens"),
}
COUNTED_OPTIMIZERS = ("sgd", "sgd-momentum", "adam", "adamw")  # those whose state a report can hold


class OptionRefused(AnalysisError):
    """A model does not take an option. Its arguments are the option's field in ``Request``, the model, and why."""

    @property
    def option(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        option, model, why = self.args
        return f"{flag(option)} does not apply to {model}: {why}; leave it out"


@dataclass(frozen=True)
class Request:
    """The model options of one command. Each field is named as its option is; what was not given is falsy or None."""

    arg: tuple[Setting, ...] = ()
    revision: str | None = None
    input: tuple[InputSpec, ...] = ()
    batch: int | None = None
    seq: int | None = None
    past: int | None = None
    resolution: tuple[int, int] | None = None
    generate: int | None = None
    steps: int | None = None
    images: int | None = None
    seconds: float | None = None
    frames: int | None = None
    dtype: str | None = None
    quantize: str | None = None
    train: bool = False
    real_weights: bool = False
    optimizer: str | None = None
    tracer: str | None = None
    device: str | None = None
    gpu: Gpu | None = None
    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    lora_dropout: float | None = None

    def __post_init__(self) -> None:
        for option in (*SIZES, *WORKLOAD_SIZES, "lora"):
            size = getattr(self, option) or 0
            check_size(option, max(size) if isinstance(size, tuple) else size)
        check_counts(dict(self.arg))

    @classmethod
    def of(cls, args: argparse.Namespace) -> Request:
        values = {field.name: getattr(args, field.name, field.default) for field in fields(cls)}
        lists = {name: tuple(getattr(args, name, None) or ()) for name in ("input", "arg", "lora_targets")}
        request = cls(**{**values, **lists})  # type: ignore[arg-type]
        for option in ("input", "arg"):
            names = [item.name for item in getattr(request, option) if item.name]
            if twice := [name for name in names if names.count(name) > 1]:
                raise AnalysisError(f"--{option} gives {twice[0]} twice; keep one")
        if request.optimizer and not request.train:
            raise AnalysisError("--optimizer is for a training step; add --train")
        return request

    def given(self) -> list[str]:
        """The names of the fields that are not at their default."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]


def searched(args: argparse.Namespace) -> str | None:
    """The option that is given as ``max``."""
    found = [option for option in SEARCHABLE if getattr(args, option) == LARGEST]
    if len(found) > 1:
        raise AnalysisError(f"{flag(found[0])} and {flag(found[1])} are both {LARGEST}; give one of them a number")
    return found[0] if found else None


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def reader(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """One of our parsers as an argparse ``type``, so that its error names the option."""

    def read(text: str) -> Any:
        try:
            return parse(text)
        except AnalysisError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """MODEL and its input options, as ``Request.of`` reads them."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_input_arguments(parser)


def add_input_arguments(
    parser: argparse.ArgumentParser, *, searches: bool = False, hidden: Collection[str] = ()
) -> None:
    """The ``hidden`` sizes are left out of the help. They are still read, so that an error can say why not."""
    add = parser.add_argument_group("the model").add_argument
    add(
        "--arg",
        action="append",
        type=reader(parse_setting),
        metavar="NAME=VALUE",
        help="an argument of its builder or a field of its config, such as num_classes=10; repeat it for more",
    )
    add("--revision", metavar="REV", help="a branch, tag or commit on the Hugging Face hub (default: main)")
    add = parser.add_argument_group("the input (a sensible one is picked, and printed)").add_argument
    add(
        "--input",
        action="append",
        type=reader(parse_input),
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="one tensor, such as 1x3x224x224 or input_ids=1x128:int64; repeat it for more",
    )
    for option, (least, described) in SEARCHABLE.items():
        if searches:
            described += f"; {LARGEST} finds the largest that fits"
        described = argparse.SUPPRESS if option in hidden else described
        parse = partial(_size_or_largest if searches else parse_whole, least=least)
        add(flag(option), type=reader(parse), metavar=f"N|{LARGEST}" if searches else "N", help=described)
    described = "the size of an image or a frame; alone, it gives a vision-language model one image"
    add("--resolution", type=reader(parse_resolution), metavar="N|HxW", help=described)
    add("--images", type=reader(parse_whole), metavar="N", help="the images in each prompt of a vision-language model")
    add("--seconds", type=reader(parse_seconds), metavar="S", help="the length of the audio, such as 30 or 2.5")
    add("--frames", type=reader(parse_whole), metavar="N", help="the frames of a video, for a model that takes one")
    described = argparse.SUPPRESS if "steps" in hidden else "the denoising steps of a diffusion pipeline"
    add("--steps", type=reader(parse_whole), metavar="N", help=described)
    add("--dtype", type=reader(_float_dtype), help=f"of weights and inputs: {', '.join(FLOAT_DTYPES)}")
    described = f"store the layers' weights in fewer bits: {', '.join(SCHEMES)}; int4:32 sets the group size"
    add("--quantize", type=reader(parse_scheme), metavar="SCHEME[:GROUP]", help=described)


def add_analysis_arguments(
    parser: argparse.ArgumentParser, *, optimizer: bool = True, numbered_gpus: bool = False
) -> None:
    """A command that takes a training loop has that loop's --optimizer, and not this one.

    A command that can also run the model takes ``numbered_gpus``, such as cuda:1.
    """
    group = parser.add_argument_group("the analysis")
    add = group.add_argument
    add_train_argument(group)
    if optimizer:
        add(
            "--optimizer",
            type=lambda text: text.lower().replace("_", "-"),
            choices=COUNTED_OPTIMIZERS,
            help="add its state to the memory of --train",
        )
    described = "whose kernels and memory; cuda needs no GPU (default: cpu, unless the model asks for cuda)"
    if numbered_gpus:
        add("--device", type=reader(_device), metavar="{cpu,cuda,cuda:N}", help=described)
    else:
        add("--device", type=str.lower, choices=("cpu", "cuda"), help=described)
    add("--tracer", type=str.lower, choices=("auto", "dispatch", "fx", "jit"), help="default: auto")
    add_real_weights_argument(group)


def add_train_argument(parser: Any) -> None:
    parser.add_argument("--train", action="store_true", help="a training step: train mode, with the backward pass")


def add_real_weights_argument(parser: Any) -> None:
    parser.add_argument("--real-weights", action="store_true", help="allocate the weights, however large they are")


def add_convention_argument(parser: Any) -> None:
    parser.add_argument("--convention", type=str.lower, choices=CONVENTIONS, help="the count to show (default: macs)")


def add_depth_argument(parser: Any, default: str) -> None:
    described = f"levels of modules to show, or 'all' (default: {default})"
    parser.add_argument("--depth", type=reader(parse_limit), default=argparse.SUPPRESS, metavar="N", help=described)


def add_output_argument(parser: Any, formats: str) -> None:
    described = f"write {formats}, by the extension; repeat it for more"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=described)


def add_strict_argument(parser: Any) -> None:
    parser.add_argument("--strict", action="store_true", help="exit with status 1 if an operator is unknown")


def _size_or_largest(text: str, least: int) -> int | str:
    return LARGEST if text.strip().lower() == LARGEST else parse_whole(text, least)


def _device(text: str) -> str:
    if not re.fullmatch("cpu|cuda(:[0-9]+)?", name := text.strip().lower()):
        raise AnalysisError(f"no device named {text!r}; choose from cpu, cuda and cuda:N")
    return name


def _float_dtype(text: str) -> str:
    dtype = parse_dtype(text)
    if dtype not in FLOAT_DTYPES:
        raise AnalysisError(f"weights cannot be cast to {dtype}; choose from {', '.join(FLOAT_DTYPES)}")
    return dtype
