"""Switches cuDNN's attention off as soon as torch is imported, since the mock lacks the interface that it uses.

Python runs this file at startup, as its folder is on the PYTHONPATH of a process on the mock. It does not import
torch itself, so that the process imports what it would on a real GPU, and in the same order.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _TorchLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.backends.cuda.enable_cudnn_sdp(False)


class _TorchFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


if __name__ == "sitecustomize":  # and not when pytest looks here for doctests
    sys.meta_path.insert(0, _TorchFinder)
