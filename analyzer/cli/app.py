"""Pick the subcommand, and turn whatever goes wrong into one line and an exit status."""

from __future__ import annotations

import argparse
import difflib
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from analyzer.cli.progress_line import showing_progress
from analyzer.cli.terminal import BAD_INPUT, PROGRAM, exit_cause, tell
from analyzer.errors import AnalysisError, AnalysisWarning

_COMMANDS = {
    "estimate": "whether a model fits on a GPU, how fast it runs there, and at what cost",
    "plan": "the ways to train a model on many GPUs that fit, fastest first",
    "gpus": "the GPUs that estimate knows by name",
    "calibrate": "measure the GPU at hand into a file for estimate",
    "table": "several models in one table, as text, Markdown, CSV or LaTeX",
    "diff": "what changed between two models or saved reports",
    "scale": "how the cost grows with sequence length, batch, resolution or another size",
    "check": "hold a model to a budget, a baseline or a GPU, by exit status",
    "profile": "run a model, and show where its time goes",
}
# The library's advice names its own arguments.
_SPELLINGS = {
    r"""\btracer=["'](\w+)["']""": r"--tracer \1",
    r"\bbackward=True": "--train",
    r"\btensor_plan=": "--tp-plan",
    "pass peak_flops= and bandwidth=": "pass --peak-flops and --bandwidth",
    "pass device= ": "pass --device ",
    r"""\bdevice=["'](\w+)["'] was given""": r"--device \1 was given",
    "name the modules, or their classes": "name the modules or their classes with --checkpoint-modules",
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnalysisError(f"{message}{' See' if message.endswith('?') else '; see'} {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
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
    except SystemExit as error:  # its status may be 0, which would pass for a check that held
        if args.debug:
            raise RuntimeError(exit_cause(error)) from error
        tell(f"error: {exit_cause(error)}; --debug shows where")
        return BAD_INPUT
    except Exception as error:
        if args.debug:
            raise
        said = str(error)
        if not isinstance(error, (AnalysisError, OSError)):
            said = f"{type(error).__name__}: {said}; --debug shows where"
        for argument, option in _SPELLINGS.items():
            said = re.sub(argument, option, said)
        tell(f"error: {said}")
        return BAD_INPUT


def _run(words: list[str], args: argparse.Namespace) -> int:
    words = [*words[1:], "--help"] if words[:1] == ["help"] else words
    name = words.pop(0) if words and words[0] in _COMMANDS else None
    args.words = words  # as they were typed
    command = importlib.import_module(f"analyzer.cli.{name or 'count'}")
    others = "".join(f"\n  {PROGRAM} {other:9} {purpose}" for other, purpose in _COMMANDS.items())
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
        _, strays = parser.parse_known_intermixed_args(words, args)
    except SystemExit:  # after --help or --version
        return 0
    if strays:
        parser.error(f"unrecognized arguments: {' '.join(strays)}{_hint(strays, parser, args, main=not name)}")
    with warnings.catch_warnings(), showing_progress():
        warnings.simplefilter("ignore", AnalysisWarning)  # every rendering names the unknown operators itself
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # from importing torch; nothing here needs it
        return command.run(args)


def _hint(strays: list[str], parser: argparse.ArgumentParser, args: argparse.Namespace, *, main: bool) -> str:
    if typed := next((word.partition("=")[0] for word in strays if word.startswith("--")), None):
        known = re.findall(r"--[a-z-]+", parser.format_usage())
        near = [option for option in known if option[2:] in typed] or difflib.get_close_matches(typed, known, n=1)
        return f"; did you mean {near[0]}?" if near else ""
    if getattr(args, "input", None) and all(re.fullmatch(r"[0-9,x()\[\]]+", word) for word in strays):
        return "; write a shape without spaces, and --input before each, such as --input 1x3x224x224"
    return f"; name one MODEL, or start with a command: {', '.join(_COMMANDS)}" if main else ""
