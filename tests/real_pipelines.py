"""Pipelines with weights and true tokenizers, made with none of the analyzer's code."""

import json

import pytest
import torch

from benchmarks.oracle import reference_macs

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
pytest.importorskip(
    "tqdm"
).tqdm.monitor_interval = 0  # or a real run's progress bar leaves a thread for all later tests


def real_pipeline(folder):
    """The pipeline of a folder of configs, and a module that holds its models."""
    from tokenizers import Tokenizer, models

    index, parts = json.loads((folder / "model_index.json").read_text()), {}
    kind = index.pop("_class_name")
    for name, (library, class_name) in index.items():
        home = {"diffusers": diffusers, "transformers": transformers}.get(library)
        cls = getattr(home or getattr(diffusers.pipelines, library), class_name)
        if "tokenizer" in name:
            words = Tokenizer(models.WordLevel({"pad": 0, "any": 1}, unk_token="any"))
            length = 77 if "CLIP" in class_name else 512
            parts[name] = transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, pad_token="pad", model_max_length=length
            )
        elif library == "diffusers":
            parts[name] = cls.from_config(cls.load_config(folder / name))
        elif issubclass(cls, torch.nn.Module):
            parts[name] = cls(cls.config_class.from_pretrained(folder / name))
        else:
            parts[name] = cls()
    pipeline = getattr(diffusers, kind)(**parts)
    return pipeline, torch.nn.ModuleList(p for p in parts.values() if isinstance(p, torch.nn.Module)).eval()


def run_for_real(pipeline, modules, **kwargs):
    modules.forward = lambda: pipeline(**kwargs)
    return reference_macs(modules, (), {})
