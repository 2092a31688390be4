"""What a pass does around the model's call for the sake of CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from analyzer.graph import Gradient
from analyzer.notes import NoteKind
from analyzer.trace.pretence.autocast_blocks import watching_autocast
from analyzer.trace.pretence.running import Pretence
from analyzer.trace.recording import Recording
from analyzer.trace.tensors import spec_of, storages_of


@contextmanager
def as_on_cuda(pretence: Pretence, recording: Recording) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(pretence.active())
        stack.enter_context(watching_autocast(on_doubt=partial(recording.note, NoteKind.UNREAD_AUTOCAST)))
        if torch.is_autocast_enabled("cpu"):  # it would take the carriers for the CPU
            recording.note(NoteKind.OTHER_DEVICES_AUTOCAST, "the CPU")
            stack.callback(torch.set_autocast_enabled, "cpu", True)
            torch.set_autocast_enabled("cpu", False)
        yield


@contextmanager
def until_cuda_is_asked_for(recording: Recording) -> Iterator[None]:
    def stop() -> None:
        raise recording.ask_for_cuda()

    with watching_autocast(stop, partial(recording.note, NoteKind.UNREAD_AUTOCAST)):
        yield


class GradientLog:
    """Notes when each parameter's gradient is stored, and in which storage."""

    def __init__(self, parameters: list[Tensor], recording: Recording) -> None:
        self._storages = recording.storages
        self._found: dict[int, Gradient] = {}
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf:
                parameter.register_post_accumulate_grad_hook(self._note)

    def _note(self, parameter: Any) -> None:
        if id(parameter) not in self._found:
            number = self._storages.number(storages_of(parameter.grad)[0])
            self._found[id(parameter)] = Gradient(spec_of(parameter), number, len(self._storages.log))

    def of(self, trained: list[Tensor]) -> list[Gradient]:
        return [self._found[id(parameter)] for parameter in trained if id(parameter) in self._found]
