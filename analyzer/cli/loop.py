"""The options that say which GPU a model is to run on, and in what loop."""

from __future__ import annotations

import argparse
import contextlib
from typing import NamedTuple

from analyzer.cli import ranks
from analyzer.cli.gpu_list import ALL
from analyzer.cli.options import Request, flag, reader
from analyzer.cli.shapes import parse_dtype, parse_whole
from analyzer.cli.terminal import PROGRAM, tell
from analyzer.errors import AnalysisError
from analyzer.predict.gpu import Gpu
from analyzer.predict.optimizers import OPTIMIZERS, optimizer_name
from analyzer.predict.parallel import Parallel
from analyzer.predict.training import Training

_NO_OPTIMIZER, _DEFAULT_OPTIMIZER = "none", "adamw"
_AUTOCAST_DTYPES = ("bfloat16", "float16")
_SPEEDUPS = ("compile", "tf32", "channels_last")
_LORA_OPTIONS = ("lora_targets", "lora_dropout")
_TRAINING_OPTIONS = ("accumulate", "checkpoint", "checkpoint_modules", "master_weights", "lora", *_LORA_OPTIONS)


class Loop(NamedTuple):
    """``estimate``'s arguments, and then what a script would set before the call."""

    gpu: Gpu
    autocast: str | None
    training: Training | None
    compiled: bool
    tf32: bool
    channels_last: bool
    parallel: Parallel | None = None


def add_arguments(parser: argparse.ArgumentParser, *, several_gpus: bool = False, plans: bool = False) -> None:
    """A command that ``plans`` always trains, and chooses the accumulation itself."""
    add = parser.add_argument_group("the GPU").add_argument
    described = f"such as h100 or rtx4090 (see {PROGRAM} gpus), or a file that describes one"
    more = f"; several, repeated or with commas, or {ALL}, give a row for each" if several_gpus else ""
    add("--gpu", action="append", metavar="NAME|FILE", help=described + more)
    add("--autocast", type=reader(_parse_autocast), metavar="DTYPE", help="run under autocast to bfloat16 or float16")
    described = "fuse the kernels that torch.compile would" + (
        "" if plans else "; with --generate, over a static cache"
    )
    add("--compile", action="store_true", default=None, help=described)
    add("--tf32", action="store_true", default=None, help="let matrix products in float32 run in TF32")
    add("--channels-last", action="store_true", default=None, help="put 4-d weights and inputs in that layout")
    title = "the training loop" if plans else "the training loop on that GPU (each option implies --train)"
    add = parser.add_argument_group(title).add_argument
    add(
        "--optimizer",
        type=reader(_parse_optimizer),
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)} or {_NO_OPTIMIZER} (default: {_DEFAULT_OPTIMIZER})",
    )
    described = argparse.SUPPRESS if plans else "micro-batches in a step, each of --batch"
    add("--accumulate", type=reader(parse_whole), metavar="N", help=described)
    described = "activation checkpointing of the repeated blocks"
    described += ", in every plan (default: plans with it and without)" if plans else ""
    add("--checkpoint", action="store_true", default=None, help=described)
    add(
        "--checkpoint-modules",
        action="extend",
        type=reader(_parse_names),
        metavar="NAME,...",
        help="checkpoint these classes or modules in their place",
    )
    add("--master-weights", action="store_true", default=None, help="the optimizer has float32 copies of the weights")
    add("--lora", type=reader(parse_whole), metavar="RANK", help="train only LoRA adapters, made by peft")
    add(
        "--lora-targets",
        action="extend",
        type=reader(_parse_names),
        metavar="NAME,...",
        help="such as q_proj,v_proj, or all-linear (default: peft's for the architecture, else all-linear)",
    )
    add("--lora-dropout", type=reader(_parse_probability), metavar="P", help="dropout before each adapter (default: 0)")


def given(args: argparse.Namespace) -> list[str]:
    """Those options that mean nothing without --gpu."""
    known = ("autocast", *_SPEEDUPS, *_TRAINING_OPTIONS, *ranks.OPTIONS)
    return [option for option in known if getattr(args, option, None) is not None]


def read(args: argparse.Namespace, gpu: Gpu) -> tuple[Request, Loop]:
    """The model's options and the loop's. The optimizer is the loop's, and not the request's."""
    for option in _LORA_OPTIONS:
        if option in given(args) and not args.lora:
            raise AnalysisError(f"{flag(option)} needs --lora RANK")
    if args.master_weights and args.optimizer == _NO_OPTIMIZER:
        raise AnalysisError("--master-weights are the optimizer's; name one with --optimizer")
    implying = [option for option in ("optimizer", *_TRAINING_OPTIONS) if getattr(args, option) is not None]
    implying += ["shard"] if getattr(args, "shard", None) == "optimizer" else []
    trains = args.train or bool(implying)
    for option, what in (("past", "a step of decoding"), ("generate", "inference")):
        if trains and getattr(args, option) is not None:
            raise AnalysisError(f"--{option} is {what}, and {flag([*implying, 'train'][0])} is for training; keep one")
    request = Request.of(argparse.Namespace(**{**vars(args), "train": trains, "optimizer": None, "gpu": gpu}))
    speedups = bool(args.compile), bool(args.tf32), bool(args.channels_last)
    loop = Loop(gpu, args.autocast, None, *speedups, ranks.parallel_of(args))
    if not trains:
        return request, loop
    optimizer = args.optimizer or _DEFAULT_OPTIMIZER
    if not args.train:
        tell(f"note: {flag(implying[0])} is for training, so this is --train --optimizer {optimizer}")
    training = Training(
        None if optimizer == _NO_OPTIMIZER else optimizer,
        accumulate=args.accumulate or 1,
        checkpoint=args.checkpoint_modules or bool(args.checkpoint),
        master_weights=bool(args.master_weights),
    )
    return request, loop._replace(training=training)


def _parse_optimizer(text: str) -> str:
    return _NO_OPTIMIZER if text.strip().lower() == _NO_OPTIMIZER else optimizer_name(text)


def _parse_autocast(text: str) -> str:
    dtype = parse_dtype(text)
    if dtype not in _AUTOCAST_DTYPES:
        raise AnalysisError(f"autocast runs in {' or '.join(_AUTOCAST_DTYPES)}, not {dtype}")
    return dtype


def _parse_names(text: str) -> list[str]:
    names = [name.strip() for name in text.removesuffix(",").split(",")]
    if not all(names):
        raise AnalysisError(f"cannot read {text!r}; write names with a comma between each two")
    return names


def _parse_probability(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise AnalysisError(f"{text!r} is not a number from 0 up to 1, such as 0.05")
