"""The built-in GPUs, and finding one by any of its usual names.

Peaks, bandwidths and links are NVIDIA's datasheet figures as public projects give them, chiefly NVIDIA's
aiconfigurator, Stas Bekman's ml-engineering, Lightning and NeuSight. Peaks are dense, and a GeForce card's are with
float32 accumulation. A figure that no source confirmed is left out, but for a few cards' power limits.

Memory is what torch sees. That is a reported figure for the H100 and the 80 GB A100, and follows from ``_seen`` for
the rest. The context is a reported figure for the H100 alone, and every card is given that one.
"""

from __future__ import annotations

import difflib
import re
from typing import NamedTuple

from analyzer.errors import AnalysisError, UnknownNameError
from analyzer.predict.gpu import PEAK_DTYPES, Gpu
from analyzer.predict.speed import fitted

_DRIVER_MIB = 512


def _seen(listed_mib: int) -> str:
    """What torch sees of the total that nvidia-smi lists: the driver keeps some, 469 MiB of an H100's 81,559."""
    return f"{listed_mib - _DRIVER_MIB}MiB"


def _marketed(gigabytes: int, *, ecc: bool = False) -> str:
    """The same from the size on the box. On GDDR memory, error correction takes a sixteenth."""
    return _seen(gigabytes * (960 if ecc else 1024))


class _Card(NamedTuple):
    name: str
    model: str  # what is left of its names without the form and the size
    form: str  # "sxm" or "pcie"
    gigabytes: int  # as marketed
    memory: str
    capability: float
    teraflops: tuple[float | None, ...]  # in the order of PEAK_DTYPES
    bandwidth: int  # GB/s
    sms: int | None
    l2_cache: int | None  # MiB
    link_bandwidth: int | None  # GB/s, one way
    watts: int


_A100 = (19.5, 156, 312, 312, None, 624)
_H200 = (67, 494.5, 989, 989, 1979, 1979)
# fmt: off
_CARDS = (
    _Card("b300", "b300", "sxm", 288, _seen(275_040), 10.3,
          (80, 1125, 2250, 2250, 4500, 153.5, 14000), 7750, None, None, 900, 1100),
    _Card("gb200", "gb200", "sxm", 186, _seen(189_471), 10.0,
          (80, 1250, 2500, 2500, 5000, 5000, 10000), 8000, None, 126, 900, 1200),
    _Card("b200", "b200", "sxm", 180, _seen(183_359), 10.0,
          (80, 1125, 2250, 2250, 4500, 4500, 9000), 7700, 148, None, 900, 1000),
    _Card("h200", "h200", "sxm", 141, _seen(143_771), 9.0, _H200, 4800, 132, 50, 450, 700),
    _Card("gh200-96gb", "gh200", "sxm", 96, _seen(97_871), 9.0, _H200, 4000, 132, None, None, 700),
    _Card("h100", "h100", "sxm", 80, "79.19GiB", 9.0, (66.9, 494.7, 989.4, 989.4, 1979, 1979), 3350, 132, 50, 450, 700),
    _Card("h100-pcie", "h100", "pcie", 80, "79.19GiB", 9.0,
          (51.2, 378, 756, 756, 1513, 1513), 2000, 114, None, 64, 350),
    _Card("a100-80gb", "a100", "sxm", 80, "79.15GiB", 8.0, _A100, 2039, 108, 40, 300, 400),
    _Card("a100-80gb-pcie", "a100", "pcie", 80, "79.15GiB", 8.0, _A100, 1935, 108, 40, 32, 300),
    _Card("a100-40gb", "a100", "sxm", 40, _marketed(40), 8.0, _A100, 1555, 108, 40, 300, 400),
    _Card("a100-40gb-pcie", "a100", "pcie", 40, _marketed(40), 8.0, _A100, 1555, 108, 40, 32, 250),
    _Card("a40", "a40", "pcie", 48, _marketed(48, ecc=True), 8.6,
          (37.4, 74.8, 149.7, 149.7, None, 299.3), 696, 84, None, 32, 300),
    _Card("a30", "a30", "pcie", 24, _marketed(24), 8.0, (None, None, 165, 165, None, 330), 933, None, None, 32, 165),
    _Card("l40s", "l40s", "pcie", 48, _seen(46_068), 8.9, (91.6, 183, 362, 362, 733, 733), 864, 142, None, 32, 350),
    _Card("l4", "l4", "pcie", 24, _marketed(24, ecc=True), 8.9, (30.3, 60, 121, 121, 242, 242), 300, 58, 48, 32, 72),
    _Card("t4", "t4", "pcie", 16, _marketed(16, ecc=True), 7.5, (8.1, None, 65, None, None, 130), 320, 40, 4, None, 70),
    _Card("v100", "v100", "sxm", 32, _marketed(32), 7.0, (15.7, None, 125), 900, 80, 6, None, 300),
    _Card("v100-pcie", "v100", "pcie", 32, _marketed(32), 7.0, (14, None, 112), 900, 80, 6, None, 250),
    _Card("v100-16gb", "v100", "sxm", 16, _marketed(16), 7.0, (15.7, None, 125), 900, 80, 6, None, 300),
    _Card("v100-16gb-pcie", "v100", "pcie", 16, _marketed(16), 7.0, (14, None, 112), 900, 80, 6, None, 250),
    _Card("p100", "p100", "pcie", 16, _marketed(16), 6.0, (9.3, None, 18.7), 732, 56, 4, None, 250),
    _Card("p4", "p4", "pcie", 8, _marketed(8, ecc=True), 6.1, (5.7,), 192, 20, 2, None, 75),
    _Card("rtx-pro-6000-workstation", "rtxpro6000workstation", "pcie", 96, _seen(97_887), 12.0,
          (126, 251.9, 503.8, 503.8, 1008, 1008, 2015), 1792, 188, 128, 64, 600),
    _Card("rtx-pro-6000-max-q", "rtxpro6000maxq", "pcie", 96, _seen(97_887), 12.0,
          (None, None, 438.9, 438.9), 1792, 188, 128, 64, 300),
    _Card("rtx-a6000", "rtxa6000", "pcie", 48, _marketed(48), 8.6,
          (38.7, 77.4, 154.8, 154.8, None, 309.7), 768, 84, None, 32, 300),
    _Card("rtx5090", "rtx5090", "pcie", 32, _seen(32_607), 12.0,
          (104.8, None, 209.5, 209.5, 419, None, 1676), 1792, 170, 96, 64, 575),
    _Card("rtx4090", "rtx4090", "pcie", 24, _marketed(24), 8.9,
          (82.6, 82.6, 165.2, 165.2, 330.3, 660.6), 1008, 128, 72, 32, 450),
    _Card("rtx3090", "rtx3090", "pcie", 24, _marketed(24), 8.6,
          (35.6, 35.6, 71, 71, None, 284), 936, 82, None, 32, 350),
)
# fmt: on
WITH_ECC_IN_GDDR = ("a40", "l40s", "l4", "t4", "p4")


def _efficiency(card: _Card) -> dict[str, float]:
    """Error correction in GDDR takes bandwidth too, which no figure of the datasheet shows."""
    return {"memory": fitted.SHARED["memory with error correction in GDDR"]} if card.name in WITH_ECC_IN_GDDR else {}


def _gpu(card: _Card) -> Gpu:
    return Gpu(
        card.name,
        card.memory,
        capability=card.capability,
        peak_flops={dtype: f"{rate}T" for dtype, rate in zip(PEAK_DTYPES, card.teraflops) if rate},
        bandwidth=card.bandwidth * 10**9,
        sms=card.sms,
        l2_cache=card.l2_cache and card.l2_cache * 2**20,
        link_bandwidth=card.link_bandwidth and card.link_bandwidth * 10**9,
        watts=card.watts,
        efficiency=_efficiency(card),
    )


GPUS = {card.name: _gpu(card) for card in _CARDS}

# Words in a device's name that do not tell one card from another.
_FILLER = re.compile(r"nvidia|tesla|geforce|blackwell|edition|hbm[0-9]e?|ac")
_OTHER_MODEL_NAMES = {
    "3090": "rtx3090",
    "4090": "rtx4090",
    "5090": "rtx5090",
    "a6000": "rtxa6000",
    "rtxpro6000maxqworkstation": "rtxpro6000maxq",
}
# A GH200 with 96 GB on its GPU is named for the memory of its CPU.
_OTHER_SIZES = {("gh200", 480): 96, ("gh200", 120): 96}


def find_gpu(name: str) -> Gpu:
    """The built-in GPU of this name, which may also be what ``torch.cuda.get_device_name()`` gives.

    >>> find_gpu("H100").name, find_gpu("NVIDIA A100-SXM4-40GB").name, find_gpu("RTX 4090").name
    ('h100', 'a100-40gb', 'rtx4090')
    """
    for card in _CARDS:
        if _words(card.name, "") == _words(name, ""):
            return GPUS[card.name]
    model, forms, sizes = _split(name)
    family = [card for card in _CARDS if card.model == model]
    matches = [card for card in family if forms <= {card.form} and sizes <= {card.gigabytes}]
    # A size may be left unsaid only where the built-in name leaves it unsaid, and an unsaid form is SXM.
    chosen = [card for card in matches if sizes or not card.name.removesuffix("-pcie").endswith("gb")]
    if chosen:
        return GPUS[max(chosen, key=lambda card: card.form == "sxm").name]
    if matches:
        choices = " or ".join(repr(card.name) for card in matches)
        raise AnalysisError(f"the GPU {name!r} comes with more than one size of memory; say {choices}")
    near = [card.name for card in family] or _nearest(model)
    hint = f"did you mean {' or '.join(map(repr, near))}? " if near else ""
    raise UnknownNameError(
        f"no GPU named {name!r}; {hint}`flop-analyzer gpus` lists those that are built in, and how to describe another"
    )


def _words(name: str, separator: str) -> str:
    return separator.join(re.findall(r"[^\W_]+", name.casefold()))


def _split(name: str) -> tuple[str, set[str], set[int]]:
    """The model, forms and sizes in a name. A word that is not understood stays in the model, and so matches none."""
    model, forms, sizes = "", set(), set()
    for word in re.sub(r" (gi?b|e)\b", r"\1", _words(name, " ")).split():  # "80 GB" and "PCI-E" are one word each
        if found := re.fullmatch(r"(sxm|pcie)[0-9]?", word):
            forms.add(found[1])
        elif found := re.fullmatch(r"([0-9]{1,3})(g|gb|gib)", word):
            sizes.add(int(found[1]))
        elif not _FILLER.fullmatch(word):
            model += word
    model = _OTHER_MODEL_NAMES.get(model, model)
    return model, forms, {_OTHER_SIZES.get((model, size), size) for size in sizes}


def _nearest(model: str) -> list[str]:
    models = difflib.get_close_matches(model, dict.fromkeys(card.model for card in _CARDS), n=3, cutoff=0.6)
    return [card.name for near in models for card in _CARDS if card.model == near][:4]
