"""From one MODEL of ``flop-analyzer table`` to its rows: counted, predicted and measured as the options ask."""

from __future__ import annotations

import argparse
import contextlib
import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from analyzer.cli import loop, options, profile
from analyzer.cli.entries import Entry
from analyzer.cli.gpu_list import read_gpus
from analyzer.cli.options import OptionRefused, Request, flag
from analyzer.cli.results import public_cause, refuse_for_saved, saved_format
from analyzer.cli.terminal import tell
from analyzer.errors import AnalysisError
from analyzer.render.several.rows import Row
from analyzer.tables import row_of

# In a table of several kinds of model, each of these is for the models that take it.
_SIZES = ("seq", "resolution", "images", "seconds", "frames", "steps")
_ONLY_PREDICTED = ("autocast", "compile", "tf32", "channels_last")
_NO_ROOF = {"peak_flops": 1.0, "bandwidth": 1.0}  # the table shows no roof, and measuring one takes time


class RowMaker:
    """Making one refuses options that do not go together, so that this happens before any model is built."""

    def __init__(self, entry: Entry, shared: argparse.Namespace) -> None:
        self._entry, self._args = entry, entry.options(shared)
        self.left_out: set[str] = set()  # the shared sizes that this model does not take
        args = self._args
        self._check_latency()
        self._gpus = read_gpus(args.gpu) if args.gpu else []
        if self._gpus:
            if args.tracer not in (None, "auto"):
                raise AnalysisError(f"--tracer {args.tracer} does not go with --gpu; leave it out")
            if args.device == "cpu" and not args.latency:  # with --latency, it is where the model is run
                raise AnalysisError("--device cpu does not go with --gpu; leave it out")
            request, self._loop = loop.read(args, self._gpus[0])
            self._request = replace(request, device=None)
        else:
            if given := loop.given(args):
                raise AnalysisError(f"{flag(given[0])} needs --gpu NAME")
            if args.optimizer not in (None, *options.COUNTED_OPTIMIZERS):
                raise AnalysisError(f"--optimizer {args.optimizer} needs --gpu NAME")
            self._request = replace(Request.of(args), device=args.device and args.device.partition(":")[0])
        self.is_saved = False
        with contextlib.suppress(AnalysisError):  # a missing or damaged file is that row's failure, and no more
            self.is_saved = bool(saved_format(entry.model))
        if self.is_saved:
            refuse_for_saved(list(entry.own), entry.model)

    def _check_latency(self) -> None:
        args = self._args
        if not args.latency:
            for option in ("warmup", "repeats"):
                if getattr(args, option) is not None:
                    raise AnalysisError(f"{flag(option)} needs --latency")
            return
        reasons = dict.fromkeys(("train", "optimizer", *loop.given(args)), "it times one forward pass")
        reasons |= dict.fromkeys(_ONLY_PREDICTED, "only the prediction would have it; --dtype applies to both")
        for option, why in (reasons | profile.NOT_TIMED).items():
            if getattr(args, option):
                raise AnalysisError(f"{flag(option)} does not go with --latency: {why}")
        if args.device:
            from analyzer.measure.clocks import find_device

            find_device(args.device)

    def rows(self) -> list[Row]:
        """One, or one for each GPU. No error of the model's is raised: it is told, and kept in the row."""
        if self.is_saved:
            return [self._attempt(self._saved, "Failed")]
        if self._gpus:
            rows = [self._attempt(partial(self._predicted, at), self._failed_on(at)) for at in range(len(self._gpus))]
        else:
            rows = [self._attempt(self._counted, "Failed")]
        if not self._args.latency or not any(row.report for row in rows):
            return rows
        timed = self._attempt(self._measured, "Failed to run, so there is no latency")
        return [row._replace(timings=timed.timings, failure=timed.failure) if row.report else row for row in rows]

    def _failed_on(self, at: int) -> str:
        return f"Failed for {self._gpus[at].name}" if len(self._gpus) > 1 else "Failed"

    def _attempt(self, make: Callable[[], Row], verdict: str) -> Row:
        while True:
            try:
                saved_format(self._entry.model)  # refuses a JSON file that is neither a result nor a config
                with self._scope():
                    return make()
            except (Exception, SystemExit) as error:
                if not (isinstance(error, OptionRefused) and self._leave_out(error.option)):
                    if self._args.debug:
                        raise
                    cause = public_cause(error, self._entry.model)
                    tell(f"error: {self._entry.name}: {cause}")
                    return Row(self._entry.name, failure=f"{verdict}: {cause}")

    def _scope(self) -> contextlib.AbstractContextManager:
        if self.is_saved:  # which needs no torch
            return contextlib.nullcontext()
        from analyzer.cli.models import separately

        return separately()

    def _leave_out(self, option: str) -> bool:
        """Do without a shared size, and return whether it was one."""
        if option not in _SIZES or option in self._entry.own or option in self.left_out:
            return False
        self.left_out.add(option)
        self._request = replace(self._request, **{option: None})  # type: ignore[arg-type]
        setattr(self._args, option, None)
        tell(f"note: {flag(option)} does not apply to {self._entry.model}, so its row is without it")
        return True

    def _saved(self) -> Row:
        row = row_of(self._entry.model, self._entry.name)
        for option, figure, has in (("gpu", "predicted", row.prediction), ("latency", "measured", row.timings)):
            if getattr(self._args, option) and not has:
                tell(f"note: {self._entry.model} is a saved result, so its row has no {figure} time")
        return row

    def _counted(self) -> Row:
        from analyzer.cli.models import Loader

        return row_of(Loader(self._entry.model, self._request).analyze(self._request)[0], self._entry.name)

    def _predicted(self, at: int) -> Row:
        from analyzer.cli.search import Runner

        runner = Runner(self._entry.model, self._request, self._loop, searches=None)
        return row_of(runner.on(self._gpus[at], remedies=False).estimate, self._entry.name)

    def _measured(self) -> Row:
        gc.collect()  # the model that was counted may hold real weights
        given = {name: getattr(self._args, name) for name in ("device", "warmup", "repeats")}
        run = {name: value for name, value in given.items() if value is not None}
        args = argparse.Namespace(**{**vars(self._args), "model": self._entry.model, "gpu": None})
        return row_of(profile.measure(args, run | _NO_ROOF, [])[0], self._entry.name)
