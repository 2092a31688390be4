"""What a pipeline's copy has in place of tqdm."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from analyzer.progress import report_progress


class QuietBar:
    """Takes the arguments of diffusers' ``progress_bar``, draws nothing, and reports each step as our own progress."""

    def __init__(self, iterable: Iterable | None = None, total: int | None = None) -> None:
        self._iterable, self.n = iterable, 0
        self.total = len(iterable) if isinstance(iterable, Sized) else total

    def update(self, n: int = 1) -> None:
        self.n += n
        report_progress("denoising step", self.n, self.total)

    def __iter__(self) -> Iterator[Any]:
        for item in self._iterable if self._iterable is not None else ():
            yield item
            self.update()

    def __enter__(self) -> QuietBar:
        return self

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    __exit__ = close = refresh = reset = set_description = set_postfix = set_postfix_str = _ignore
