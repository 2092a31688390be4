"""Pick the subcommand, and turn whatever goes wrong into one line and an exit status."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from analyzer.cli.terminal import BAD_INPUT, PROGRAM, tell
from analyzer.errors import AnalysisError, AnalysisWarning

_COMMANDS = {
    "diff": "what changed between two models or saved reports",
    "scale": "how the cost grows with sequence length, batch or resolution",
    "check": "hold a model to a budget or a baseline, by exit status",
    "profile": "run a model, and show where its time goes",
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnalysisError(f"{message}; see {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # type: ignore[override]
        from importlib import metadata

        try:
            print(PROGRAM, metadata.version(PROGRAM))
        except metadata.PackageNotFoundError:
            print(PROGRAM, "(not installed)")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 0, 1 for a failed check, or 2 for bad input.

    >>> main(["resnet50", "--input", "1x3x"])
    2
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = argparse.Namespace(debug=False)
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv), args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        tell("interrupted")
        return _INTERRUPTED
    except Exception as error:
        if args.debug:
            raise
        expected = isinstance(error, (AnalysisError, OSError))
        tell(f"error: {error}" if expected else f"error: {type(error).__name__}: {error}; --debug shows where")
        return BAD_INPUT


def _run(words: list[str], args: argparse.Namespace) -> int:
    name = words.pop(0) if words and words[0] in _COMMANDS else None
    command = importlib.import_module(f"analyzer.cli.{name or 'count'}")
    others = "".join(f"\n  {PROGRAM} {other:8} {purpose}" for other, purpose in _COMMANDS.items())
    parser = _Parser(
        prog=f"{PROGRAM} {name}" if name else PROGRAM,
        description=command.__doc__,
        epilog=None if name else f"other commands, each with its own --help:{others}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    try:
        parser.parse_intermixed_args(words, args)
    except SystemExit:  # after --help or --version
        return 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AnalysisWarning)  # every rendering names the unknown operators itself
        return command.run(args)
