"""Read a transformers config from a file or the hub, as the command line changes it."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from analyzer.cli.limits import check_counts
from analyzer.cli.models import hf_fields
from analyzer.cli.models.hf_dtypes import quantization_of, stated_dtype
from analyzer.cli.models.hf_hub import parse_address
from analyzer.cli.models.hf_kernels import drop_outside_kernels, switch_off_kernels
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError

REMOTE = "needs code from outside transformers, which is never run; build it in a function, and pass file.py:function"
_NO_CONFIG = "name the config.json of a transformers model"


class ConfigFile:
    """``config`` is ready to build from. This is the only step that may ask the hub, and it asks for configs alone."""

    def __init__(self, library: Any, name: str, location: str, request: Request) -> None:
        self._library, self._name = library, name
        self._fields = fields = self._read(location, request.revision)
        fields.update(setting for setting in request.arg if setting.name == "model_type")
        self.dropped_kernels = drop_outside_kernels(fields)
        self.config = self._parse()
        if request.arg:
            before = self.config
            for setting in request.arg:
                hf_fields.override(fields, before, setting)
            self.dropped_kernels += drop_outside_kernels(fields)
            self.config = self._parse()
            for setting in request.arg:
                hf_fields.check_applied(before, self.config, setting)
        self.dtype, self.quantization = stated_dtype(fields), quantization_of(fields)
        for part in parts(self.config):
            self._include_backbone(part)
            switch_off_kernels(part)

    def suspects(self) -> list[hf_fields.Mistyped]:
        """The fields to blame if the model cannot be built."""
        return list(hf_fields.mistyped(self._fields, self._library.CONFIG_MAPPING))

    def _read(self, location: str, revision: str | None) -> dict[str, Any]:
        path = Path(location).expanduser()
        file = path / "config.json" if path.is_dir() else path
        if not file.is_file():
            is_path = location[0] in "./~" or (location.endswith(".json") and ".co/" not in location)
            if path.is_dir() or is_path:
                raise AnalysisError(f"no file named {str(file)!r}; name a config.json, its folder, or a hub id")
            return self._fetch(location, revision)
        if revision:
            raise AnalysisError(f"--revision does not apply to {self._name}: it is not on the hub; leave it out")
        if file.suffix.lower() != ".json":
            raise AnalysisError(f"{location} is not a config; name the config.json beside it")
        try:
            fields = json.loads(file.read_bytes())  # as bytes, any encoding of JSON is read, with its byte order mark
        except (ValueError, RecursionError) as error:
            raise self._unreadable(f"it is not JSON: {error}", _NO_CONFIG) from error
        if not isinstance(fields, dict):
            raise self._unreadable("it has no fields", _NO_CONFIG)
        return fields

    def _fetch(self, location: str, revision: str | None) -> dict[str, Any]:
        address = parse_address(location, revision)
        wanted = "id, the revision" if address.revision else "id"
        advice = f"check the {wanted} and the connection (a gated model needs `hf auth login`), or name a config.json"
        try:
            fields, _ = self._library.PretrainedConfig.get_config_dict(
                address.id, revision=address.revision, subfolder=address.subfolder
            )
        except Exception as error:
            raise self._unreadable(_first_sentence(str(error)), advice) from error
        if not fields:
            raise self._unreadable("it has no config.json", _NO_CONFIG)
        return fields

    def _parse(self) -> Any:
        if not self._fields.keys() & {"model_type", "pretrained_cfg", "auto_map"}:  # timm's have the second
            raise self._unreadable('it has no "model_type"', f"{_NO_CONFIG}, or add --arg model_type=NAME")
        check_counts(self._fields)
        stated_dtype(self._fields)  # transformers' own error does not name the field
        suspects = self.suspects()
        if certain := [field for field in suspects if field.certain]:
            raise AnalysisError(f"cannot build {self._name}: {certain[0]}")
        # transformers 4 reads this field only as an argument.
        attention = {key: value for key, value in self._fields.items() if key == "attn_implementation"}
        fields = dict(self._fields)
        if not isinstance(fields.get("quantization_config"), dict):  # transformers' error would not name this field
            fields.pop("quantization_config", None)
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(fields), encoding="utf-8")
                return self._library.AutoConfig.from_pretrained(folder, trust_remote_code=False, **attention)
        except Exception as error:
            said = " ".join(str(error).replace(folder, self._name).split())
            if "trust_remote_code" in said:
                raise AnalysisError(f"{self._name} {REMOTE}") from error
            if "does not recognize this architecture" in said:
                raise self._unreadable(
                    _first_sentence(said), "upgrade transformers, or pass file.py:function"
                ) from error
            blamed = [field for field in suspects if isinstance(error, TypeError) or repr(field.key) in said]
            raise self._unreadable(said.rstrip("."), str(blamed[0]) if blamed else "correct it") from error

    def _include_backbone(self, part: Any) -> None:
        """A backbone may be named by its id on the hub, which cannot be asked once the model is being built."""
        if getattr(part, "use_pretrained_backbone", False):
            part.use_pretrained_backbone = False  # or its weights would be downloaded
        named = getattr(part, "backbone", None)
        in_timm = getattr(part, "use_timm_backbone", False)
        if isinstance(named, str) and not in_timm and getattr(part, "backbone_config", True) is None:
            backbone = ConfigFile(self._library, named, named, Request()).config
            backbone.update(getattr(part, "backbone_kwargs", None) or {})
            part.backbone_config, part.backbone, part.backbone_kwargs = backbone, None, None

    def _unreadable(self, why: str, advice: str) -> AnalysisError:
        return AnalysisError(f"cannot read the config of {self._name} ({why}); {advice}")


def parts(config: Any) -> Iterator[Any]:
    """A config and those inside it."""
    yield config
    for value in list(vars(config).values()):
        if hf_fields.is_config(value):
            yield from parts(value)


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.!])\s|\n", text.strip())[0].rstrip(".")
