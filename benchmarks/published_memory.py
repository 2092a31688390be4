"""The worst rank's predicted memory, beside runs on many GPUs that others have published. Nothing is fitted to them.

    python -m benchmarks.published_memory FOLDER --cache DIR [SOURCE ...]

FOLDER is that of benchmarks.prediction, whose models and cached traces these are.
"""

import argparse
import copy
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from analyzer.predict.catalog import GPUS
from analyzer.predict.parallel import Parallel
from analyzer.predict.ranks.memory import RankMemory
from analyzer.predict.training import Training
from analyzer.trace.weights.quantized import mark_packed
from benchmarks import loops
from benchmarks.prediction.foundry import read_foundry
from benchmarks.prediction.jobs import Measured, replica_of
from benchmarks.prediction.runs import rows_of
from benchmarks.prediction.titan import read_titan
from benchmarks.prediction.ultrascale import read_ultrascale
from benchmarks.test_gpu_memory import MODELS, santacoders_loss
from handles.packing import Packing

GIB = 2**30
_FMS_MODELS = {
    "bigcode/gpt_bigcode-santacoder": "SantaCoder",
    "mistralai/Mistral-7B-v0.1": "Mistral-7B",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "Mixtral-8x7B",
    "NousResearch/Llama-2-70b-hf": "Llama-2-70B",
}


def _shifted_loss(labels):
    """As in transformers 4.48, which those runs had. It shifted a copy of the logits; today's shifts the labels."""

    def loss(output):
        logits = output.logits.float()
        shifted = logits[:, :-1].contiguous()
        return nn.functional.cross_entropy(shifted.flatten(0, 1), labels[:, 1:].flatten().cuda())

    return loss


class FineTuning(NamedTuple):
    """With bfloat16 weights and flash attention. ``method`` is "full", "LoRA" or "QLoRA"."""

    name: str
    method: str
    batch: int

    compiled = False

    def arguments(self):
        cls, length, fields = MODELS[self.name]
        fields = {**fields, "sliding_window": None}
        model, inputs = loops.language(cls, self.batch, length, torch.bfloat16, self.method != "full", **fields)()
        for name, weight in model.named_parameters() if self.method == "QLoRA" else ():
            if ".layers." in name and weight.dim() > 1 and not weight.requires_grad:
                mark_packed(weight, Packing(weight.numel() * 33 // 64, weight.numel()))  # 4 bits, and a byte for 64
        return {"model": model.train(), "kwargs": {"input_ids": inputs["input_ids"]}}

    def loss(self):
        labels = torch.ones(self.batch, MODELS[self.name][1], dtype=torch.int64)
        return (santacoders_loss if self.name == "SantaCoder" else _shifted_loss)(labels)

    def tensor_plan(self):
        return None


def read_fms(folder):
    """The runs on two GPUs, under FSDP1. One that ran out of memory has none."""
    for row in rows_of(folder / "fms-acceleration" / "finetune.csv"):
        if row["num_gpus"] == "2":
            method = "QLoRA" if "bnb" in row["framework_config"] else "LoRA" if row["peft_method"] else "full"
            workload = FineTuning(
                _FMS_MODELS[row["model_name_or_path"]], method, int(row["per_device_train_batch_size"])
            )
            peak = float(row["mem_peak_torch_mem_alloc_in_bytes"] or 0) / GIB
            training = Training("adamw", loss=workload.loss(), checkpoint=True)
            yield Measured(workload, GPUS["a100-80gb"], training, Parallel(data=2, shard="full"), 0, peak or None)


def predicted(runs, cache):
    """Each run with its GpuMemory. One trace is in memory at a time."""
    by_trace = defaultdict(list)
    for run in runs:
        by_trace[run.trace_key, run.gpu.name].append(run)
    for alike in by_trace.values():
        memory = RankMemory(replica_of(alike[0], cache))
        yield from ((run, memory.of(run.training, run.parallel)) for run in alike)


def _verdict(run, memory):
    return "fits" if memory.reserved <= run.gpu.memory else "does not fit"


def show_fms(folder, cache):
    for run, memory in predicted(read_fms(folder), cache):
        peak, (name, method, batch) = memory.peak / GIB, run.workload
        beside = f"{run.memory_gib:.2f}, {peak / run.memory_gib - 1:+.1%}" if run.memory_gib else "out of memory"
        print(f"{name}, {method}, batch {batch}: peak {peak:.2f} GiB, {_verdict(run, memory)}; published {beside}")


def show_titan(folder, cache):
    """They publish torch's own reserved bytes."""
    for run, memory in predicted((run for run in read_titan(folder) if run.memory_gib), cache):
        reserved, how = (memory.reserved - memory.context) / GIB, "compiled" if run.workload.compiled else "eager"
        print(
            f"{run.workload.name}, {run.parallel.gpus} GPUs, {how}: peak {memory.peak / GIB:.1f} GiB, reserved "
            f"{reserved:.1f}; published {run.memory_gib}, {reserved / run.memory_gib - 1:+.1%}"
        )


class InHalf(NamedTuple):
    """A workload with bfloat16 weights and no autocast, so that its norms and its loss are in bfloat16 too."""

    whole: Any

    name, compiled = "in-half", False

    def arguments(self):
        arguments = self.whole.arguments()
        return arguments | {"model": copy.deepcopy(arguments["model"]).bfloat16(), "autocast": None}


def _not_fitting(runs, cache):
    return [run for run, memory in predicted(runs, cache) if memory.reserved > run.gpu.memory]


def show_foundry(folder, cache):
    runs = list(read_foundry(folder))
    missed = _not_fitting(runs, cache)
    print(f"Of {len(runs)} runs, which all fitted, {len(runs) - len(missed)} are predicted to under plain autocast")
    leaner = [
        run._replace(workload=InHalf(run.workload), training=replace(run.training, master_weights=True))
        for run in missed
    ]
    print(f"With norms and loss in bfloat16, {len(runs) - len(_not_fitting(leaner, cache))} are")


def show_ultrascale(folder, cache):
    """nanotron is another engine, and the column may be allocated or reserved bytes, so this is a loose check."""
    errors = defaultdict(list)
    for run, memory in predicted((run for run in read_ultrascale(folder) if run.memory_gib), cache):
        errors[run.parallel.pipeline].append((memory.reserved - memory.context) / GIB / run.memory_gib - 1)
    for stages, found in sorted(errors.items()):
        middle, size = statistics.median(found), statistics.median(map(abs, found))
        print(f"{stages} stages, {len(found)} runs: median error of reserved {middle:+.0%}, unsigned {size:.0%}")


SOURCES = {"fms": show_fms, "titan": show_titan, "foundry": show_foundry, "ultrascale": show_ultrascale}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sources", nargs="*", help=f"of {', '.join(SOURCES)}; the default is all")
    parser.add_argument("--cache", type=Path, required=True)
    options = parser.parse_args()
    for source in options.sources or SOURCES:
        SOURCES[source](options.folder, options.cache)
