"""Build a model whose code moves it to a GPU, with no GPU. Its tensors stay on the CPU, or on meta."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from analyzer.trace.devices.assumed import AssumedGpu, assuming
from analyzer.trace.pretence.autocast_blocks import watching_autocast
from analyzer.trace.pretence.moves import rerouted, without_pinning
from analyzer.trace.pretence.namespace import answering_for_cuda, needs_the_truth
from analyzer.trace.tensors import CPU, META
from analyzer.trace.torch_internals.clues import stack
from analyzer.trace.torch_internals.modes import function_modes_restored
from analyzer.trace.torch_internals.objects import GET_IS_CUDA


class Requests:
    asked = False  # the code did something that takes a GPU

    def note(self) -> None:
        self.asked = True


def _asking_frame() -> FrameType:
    return next(frame for frame in stack() if frame.f_code.co_name not in ("_asking_frame", "__torch_function__"))


class _StayPut(TorchFunctionMode):
    def __init__(self, requests: Requests) -> None:
        super().__init__()
        self._requests = requests

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self._requests.asked and func == GET_IS_CUDA and not needs_the_truth(_asking_frame()):
            return True  # as in an assertion after model.cuda()
        func, args, kwargs = without_pinning(func, args, kwargs or {})
        home = META if args and isinstance(args[0], Tensor) and args[0].is_meta else CPU
        if call := rerouted(func, args, kwargs, lambda _: home):
            self._requests.note()
            func, args, kwargs = call
        return func(*args, **kwargs)


@contextmanager
def building_without_gpu(*, available: bool, gpu: AssumedGpu | None = None) -> Iterator[Requests]:
    """With ``available``, the user's code is told that there is a GPU. Questions about it are answered for ``gpu``."""
    requests = Requests()
    with (
        function_modes_restored(),
        _StayPut(requests),
        answering_for_cuda(available=available, on_request=requests.note),
        watching_autocast(),
        assuming(gpu or AssumedGpu()),
    ):
        yield requests
