"""The options that ask more of a predicted time: a job's GPU-hours and cost, and the MFU of a real run."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from analyzer.analysis.quantities import parse_quantity
from analyzer.cli.options import LARGEST, flag, reader, searched
from analyzer.errors import AnalysisError
from analyzer.estimates import as_gpu
from analyzer.predict.gpu import Gpu
from analyzer.predict.records import Prediction
from analyzer.render.estimate_view import EstimateView, Work
from analyzer.render.time_rows import AUTO

_DECIMAL = r"([0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})"
_MS_PER_UNIT = {"us": 1e-3, "μs": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "min": 6e4}
NO_TOKENS = "--tokens does not apply to {}, whose input is not a batch of sequences of tokens; use --samples"


class Price(NamedTuple):
    gpu: str | None  # as it was typed
    amount: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole job, and a real run")
    add_job_arguments(group, "the GPU-hours")
    described = "of a GPU-hour, to give their cost: one for all GPUs, one for each in order, or by name as in h100=2.5"
    add_price_argument(group, "[GPU=]PRICE", described)
    described = "the time of a real call or step, such as 850ms, to give its MFU and HFU"
    group.add_argument("--measured", type=reader(_parse_duration), metavar="TIME", help=described)


def add_job_arguments(group: Any, answer: str) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    for unit, example in (("tokens", "2T"), ("samples", "1.28M")):
        described = f"give {answer} for so many {unit}, such as {example}"
        add(f"--{unit}", type=reader(partial(_parse_amount, unit=unit)), metavar="N", help=described)


def add_price_argument(group: Any, metavar: str, described: str) -> None:
    group.add_argument("--price", action="extend", type=reader(_parse_prices), metavar=metavar, help=described)


def prices_of(args: argparse.Namespace, gpus: Sequence[Gpu]) -> list[float | None]:
    if args.price and work_of(args) is None:
        raise AnalysisError("--price is that of a GPU-hour, and needs the size of the job; add --tokens or --samples")
    return _prices(args.price or [], gpus)


def work_of(args: argparse.Namespace) -> Work | None:
    return next((Work(getattr(args, unit), unit) for unit in ("tokens", "samples") if getattr(args, unit)), None)


def read(args: argparse.Namespace, gpus: Sequence[Gpu]) -> list[EstimateView]:
    """What is asked for each GPU. All that can be refused without the model is refused here."""
    work, prices = work_of(args), prices_of(args, gpus)
    if args.measured and len(gpus) > 1:
        raise AnalysisError("--measured is the time on one GPU; give --gpu only that one")
    if args.measured and (option := searched(args)):
        size = "batch" if option == "batch" else "length"
        raise AnalysisError(f"--measured is the time at one {size}; give that {size} in place of --{option} {LARGEST}")
    if "depth" in args and len(gpus) > 1:
        raise AnalysisError("--depth is for the time by module, which is shown for one GPU; give --gpu only one")
    if args.tokens and _is_vision_model(args.model):
        raise AnalysisError(NO_TOKENS.format(args.model))
    if (option := _asking(args)) and not any(gpu.peak_flops and gpu.bandwidth for gpu in gpus):
        raise AnalysisError(f"{option} needs a predicted time, and so the peak_flops and bandwidth of {gpus[0].name}")
    depth = getattr(args, "depth", AUTO)
    return [EstimateView(depth, work, price, args.measured) for price in prices]


def check_answers(args: argparse.Namespace, prediction: Prediction, *, needs_time: bool = True) -> None:
    """Refuse what only the estimate shows to have no answer."""
    if (time := prediction.time) is None:
        if needs_time and (option := _asking(args)):
            raise AnalysisError(f"{option} needs a predicted time, and the estimate for {prediction.gpu.name} has none")
    elif args.tokens and not time.tokens:
        raise AnalysisError(NO_TOKENS.format(args.model))
    elif args.samples and not time.samples:
        raise AnalysisError(f"--samples does not apply to {args.model}, whose input shows no batch")


def _is_vision_model(name: str) -> bool:
    """Whether MODEL is one of timm's or torchvision's. A bare word is torchvision's, unless it is a file or folder."""
    is_bare = re.fullmatch(r"[\w-]+", name) is not None and not os.path.exists(name)
    return is_bare or name.lower().startswith(("timm:", "torchvision:"))


def _asking(args: argparse.Namespace) -> str | None:
    return next((flag(option) for option in ("tokens", "samples", "measured") if getattr(args, option)), None)


def _prices(prices: Sequence[Price], gpus: Sequence[Gpu]) -> list[float | None]:
    """One for each GPU. A GPU that named prices leave out has none."""
    if all(price.gpu is None for price in prices) and prices:
        if len(prices) not in (1, len(gpus)):
            raise AnalysisError(
                f"--price has {len(prices)} prices for {len(gpus)} GPU{'s' * (len(gpus) > 1)}; give one for all, one "
                "for each in order, or each as GPU=PRICE, and write decimals with a point"
            )
        return [prices[at % len(prices)].amount for at in range(len(gpus))]
    named: dict[str, float] = {}
    for typed, amount in prices:
        if typed is None:
            raise AnalysisError("--price names the GPU of some prices only; name all or none, and write 2.5, not 2,5")
        if (name := _name_among(typed, gpus)) in named:
            raise AnalysisError(f"--price gives {name} twice; keep one")
        named[name] = amount
    return [named.get(gpu.name) for gpu in gpus]


def _name_among(typed: str, gpus: Sequence[Gpu]) -> str:
    names = [gpu.name for gpu in gpus]
    if alike := [name for name in names if name == typed] or [n for n in names if n.casefold() == typed.casefold()]:
        return alike[0]
    with contextlib.suppress(AnalysisError):
        if (name := as_gpu(typed).name) in names:
            return name
    raise AnalysisError(f"--price names {typed!r}, which is not among the GPUs of this estimate: {', '.join(names)}")


def _parse_amount(text: str, unit: str) -> int:
    """A B is a billion.

    >>> [_parse_amount(text, "tokens") for text in ("2T", "300B tokens", "1.5e6")]
    [2000000000000, 300000000000, 1500000]
    """
    with contextlib.suppress(AnalysisError):
        if amount := parse_quantity(text.strip().lower().removesuffix(unit), "fvcore"):  # a count with no unit's name
            return amount
    raise AnalysisError(f"{text!r} is not a clear number of {unit}, 1 or more; write it like 2T, 300B, 1.28M or 50000")


def _parse_prices(text: str) -> list[Price]:
    prices = []
    for part in text.strip().removesuffix(",").split(","):
        name, named, amount = (piece.strip() for piece in part.rpartition("="))
        found = re.fullmatch(rf"[$€£]? ?{_DECIMAL}(?: ?/ ?(?:h|hr|hour))?", amount, re.I)
        if found is None or not float(found[1]) or (named and not name):
            raise AnalysisError(f"cannot read the price {part.strip()!r}; write one above 0, like 2.5 or h100=2.5")
        prices.append(Price(name or None, float(found[1])))
    return prices


def _parse_duration(text: str) -> float:
    """In milliseconds. A bare number may be seconds or milliseconds, and so is refused."""
    found = re.fullmatch(rf"{_DECIMAL}(e[-+]?[0-9])?\s*(\w+)", text.strip().casefold())
    if found is None or found[3] not in _MS_PER_UNIT or not float(found[1]):
        raise AnalysisError(f"{text!r} is not a time above 0 with its unit; write it like 850ms, 1.2s or 40us")
    return float(found[1] + (found[2] or "")) * _MS_PER_UNIT[found[3]]
