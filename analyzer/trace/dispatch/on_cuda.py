"""What a pass does around the model's call for the sake of CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from analyzer.notes import NoteKind
from analyzer.trace.pretence.autocast_blocks import watching_autocast
from analyzer.trace.pretence.running import Pretence
from analyzer.trace.recording import Recording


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
