"""Whole-model runs that others have timed, each with the workload that repeats it on the meta device."""

import csv
import functools
import json
import re
from collections import defaultdict
from typing import NamedTuple

import torch

from analyzer import Training
from benchmarks import loops
from benchmarks.test_gpu_memory import MODELS

_TIMM_FILE = re.compile(r"benchmark-(infer|train)-amp-(nchw|nhwc)-pt(\d+)-cu\d+-(?:rtx)?([\w-]+?)(-dynamo)?\.csv")
# Names that start differently and are one design. Any other model's family is the first word of its name.
_FAMILIES = {
    "resnet": r"(legacy_)?(se|eca_?|gc|bat_|wide_|sk)?resne(x?t|st)(?!v2)|(legacy_)?senet",
    "efficientnet": r"(tf_|gc_)?efficientnet|tinynet|test_efficientnet",
    "mobilenet": r"(tf_)?mobilenet|(se)?mnasnet|spnasnet|fbnet",
    "mixnet": r"(tf_)?mixnet",
    "darknet": r"cs3|csp|(se)?darknet",
    "halonet": r"(eca_|se|lam)?(halo|botne)|lambda",
    "vovnet": r"(ese_|eca_)?vovnet",
    "vit": r"vit_|naflexvit|beit|eva|test_vit",
    "regnet": r"regnet",
    "densenet": r"densenet",
    "ghostnet": r"(rep)?ghostnet",
    "rexnet": r"rexnet",
    "mobilevit": r"mobilevit",
    "hgnet": r"hgnet",
    "nasnet": r"p?nasnet",
}
_NEUSIGHT_GPUS = {"NVIDIA A100 80GB PCIe": "a100-80gb-pcie", "NVIDIA A100-PCIE-40GB": "a100-40gb-pcie"}
_NEUSIGHT_GPUS |= {"Tesla V100-PCIE-32GB": "v100-pcie", "Tesla T4": "t4"}
_FMS_MODELS = {"bigcode/gpt_bigcode-santacoder": "SantaCoder", "mistralai/Mistral-7B-v0.1": "Mistral-7B"}


class Timm(NamedTuple):
    """Under float16 autocast with TF32. Training is on torch 1.12, which had no fused attention.

    The files do not say which runs had ``--reparam`` or ``--fast-norm``. The first shows in their parameter counts,
    and the second in the models with group norm, which it makes twice as fast.
    """

    name: str
    size: int
    batch: int
    channels_last: bool
    trains: bool
    reparameterized: bool = False
    half_norms: str = "none"  # or "all", or "not LayerNorm", which timm's transformers once took from torch

    tf32 = frozenset({"matmul", "conv"})

    @property
    def training(self):
        return Training("sgd-momentum") if self.trains else None

    def arguments(self):
        model = _timm_model(self.name, self.trains, self.reparameterized)
        for norm in (module for module in model.modules() if hasattr(module, "_fast_norm")):
            is_left_out = self.half_norms == "not LayerNorm" and type(norm).__name__ == "LayerNorm"
            norm._fast_norm = self.half_norms != "none" and not is_left_out
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x = torch.empty(self.batch, 3, self.size, self.size, device="meta", memory_format=layout)
        return {"model": model.to(memory_format=layout), "inputs": x, "autocast": torch.float16}


@functools.lru_cache(maxsize=1)
def _timm_model(name, trains, reparameterized):
    import timm
    import timm.utils

    def build():
        model = timm.create_model(name).train(trains)
        return timm.utils.reparameterize_model(model, inplace=True) if reparameterized else model

    fuses = timm.layers.use_fused_attn()
    timm.layers.set_fused_attn(fuses and not trains)
    try:
        with torch.device("meta"):
            return build()
    except (RuntimeError, NotImplementedError):  # it reads a tensor's values as it is built
        return build()
    finally:
        timm.layers.set_fused_attn(fuses)


class NeuSight(NamedTuple):
    """In float32 with unfused attention. Training is forward and backward alone."""

    name: str
    config: str  # as JSON
    length: int
    batch: int
    trains: bool

    tf32 = frozenset()

    @property
    def training(self):
        return Training(None) if self.trains else None

    def arguments(self):
        import transformers

        config = transformers.AutoConfig.for_model(**json.loads(self.config), attn_implementation="eager")
        bert = transformers.AutoModelForPreTraining if self.trains else transformers.AutoModelForSequenceClassification
        with torch.device("meta"):
            model = (bert if config.model_type == "bert" else transformers.AutoModelForCausalLM).from_config(config)
        ids = torch.ones(self.batch, self.length, dtype=torch.int64)
        return {"model": model.train(self.trains), "inputs": ids}


class FineTuning(NamedTuple):
    """With bfloat16 weights, checkpoints and AdamW."""

    name: str
    batch: int
    lora: bool

    tf32 = frozenset()
    training = Training("adamw", checkpoint=True)

    def arguments(self):
        cls, length, fields = MODELS[self.name]
        # Those runs had flash attention. Given a window, transformers would make a mask and so rule it out.
        fields = {**fields, "sliding_window": None}
        model, inputs = loops.language(cls, self.batch, length, torch.bfloat16, self.lora, **fields)()
        return {"model": model.train(), "kwargs": inputs}


class Run(NamedTuple):
    source: str  # "timm", "neusight" or "fms"
    kind: str  # "inference", "compiled" or "training"
    family: str
    gpu: str
    workload: Timm | NeuSight | FineTuning
    ms: float
    peer_ms: float | None = None  # as its source predicted


def read_runs(folder, per_family):
    timm = _thinned(list(_timm_runs(folder / "timm")), per_family)
    return [*timm, *_neusight_runs(folder / "neusight"), *_fms_runs(folder / "fms-acceleration")]


def _thinned(runs, per_family):
    """At most this many models of each family, evenly spaced by name, so that no large family decides a median."""
    families = defaultdict(set)
    for run in runs:
        families[run.family].add(run.workload.name)
    kept = set()
    for names in map(sorted, families.values()):
        count = min(per_family, len(names))
        kept.update(names[(2 * index + 1) * len(names) // (2 * count)] for index in range(count))
    return [run for run in runs if run.workload.name in kept]


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def neusight_gpu(name):
    return _NEUSIGHT_GPUS[name.replace("_", " ")]


def _timm_runs(folder):
    for path in sorted(folder.glob("benchmark-*.csv")):
        mode, layout, version, gpu, compiled = _TIMM_FILE.fullmatch(path.name).groups()
        kind = "training" if mode == "train" else "compiled" if compiled else "inference"
        norms = "none" if mode == "train" or gpu == "5090" else "all" if version == "291" else "not LayerNorm"
        for row in rows_of(path):
            name, size, batch = row["model"], int(row[f"{mode}_img_size"]), int(row[f"{mode}_batch_size"])
            workload = Timm(name, size, batch, layout == "nhwc", mode == "train", version == "291", norms)
            yield Run("timm", kind, _family(name), f"rtx{gpu}", workload, float(row[f"{mode}_step_time"]))


def _family(name):
    known = (family for family, pattern in _FAMILIES.items() if re.match(pattern, name))
    return next(known, re.match(r"[a-z]+?(?=v?\d|_|$)", name)[0])


def _neusight_runs(folder):
    for row in rows_of(folder / "models.csv"):
        name, trains = row["model"], row["mode"] == "train"
        config = (folder / "configs" / f"{name}.json").read_text(encoding="utf-8")
        workload = NeuSight(name, config, int(row["seq"]), int(row["batch"]), trains)
        times = float(row["measured_ms"]), float(row["neusight_pred_ms"])
        yield Run("neusight", "training" if trains else "inference", name, neusight_gpu(row["gpu"]), workload, *times)


def _fms_runs(folder):
    for row in rows_of(folder / "finetune.csv"):
        if (row["framework_config"], row["num_gpus"], row["status"]) == ("none", "1", "ok"):
            name, batch = _FMS_MODELS[row["model_name_or_path"]], int(row["per_device_train_batch_size"])
            ms = batch * MODELS[name][1] / float(row["train_tokens_per_second"]) * 1e3
            yield Run("fms", "training", name, "a100-80gb", FineTuning(name, batch, row["peft_method"] == "lora"), ms)
