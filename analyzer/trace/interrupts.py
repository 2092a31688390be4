"""Ctrl-C at any moment ends an analysis with KeyboardInterrupt, and with everything put back.

Python raises it wherever it happens to be. In a finalizer it is lost, in the middle of entering or leaving a context
it leaves that context half done, and torch turns it into other errors. So the signal handlers are wrapped meanwhile.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from analyzer.trace.torch_internals.clues import stack

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_NOT_INTERRUPTED = ("__enter__", "__exit__", "__del__", "_find_and_load")  # the last is an import
pending: list[BaseException] = []  # what a signal handler raised, until the analysis ends with it
_holding: set[int] = set()  # threads


class guarded_interrupts:
    """What a signal handler raises inside this block leaves the block, whatever else happens to it on the way."""

    _installed = False

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        if _in_main_thread() and not guarded_interrupts._installed:
            pending.clear()
            # The caller may be inside an import, say, and that is no reason to wait.
            self._outer_frames = {f for f in stack() if f.f_globals.get("__name__") not in (__name__, "contextlib")}
            self._handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
            for number in self._handlers:
                signal.signal(number, self._handle)
            guarded_interrupts._installed = bool(self._handlers)

    def __exit__(self, *_: object) -> None:
        if not self._handlers:
            return raise_pending()
        guarded_interrupts._installed = False
        self._outer_frames.clear()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if pending:
            raise pending.pop() from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except Exception:  # such as a timeout, which the model may mean to catch
            raise
        except BaseException as error:
            held = threading.get_ident() in _holding and not pending  # a second Ctrl-C is not held
            pending[:] = [error]
            inner = (frame for frame in stack() if frame not in self._outer_frames)
            if not held and not any(frame.f_code.co_name in _NOT_INTERRUPTED for frame in inner):
                raise


@contextmanager
def held_interrupts() -> Iterator[None]:
    """For code that is unsafe to interrupt anywhere. An interrupt waits for ``raise_pending``."""
    _holding.add(threading.get_ident())
    try:
        yield
    finally:
        _holding.discard(threading.get_ident())


def raise_pending() -> None:
    """Raise an interrupt that had to wait, or that the model swallowed."""
    if pending and _in_main_thread():
        raise pending[0] from None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
