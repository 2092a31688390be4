"""``python -m tests.mock_gpu [--sm 80] [--memory BYTES] ARGS...`` runs ``python ARGS...`` on the mock GPU."""

from __future__ import annotations

import os
import sys

from tests.mock_gpu.build import obstacle
from tests.mock_gpu.launch import environment


def main(arguments: list[str]) -> None:
    # Not argparse, which would take Python's own options, such as -m, for ours.
    settings = {}
    while arguments and arguments[0] in ("--sm", "--memory"):
        option, value = arguments[0], "".join(arguments[1:2])
        if not value.isdecimal():
            sys.exit(f"{option} takes a whole number, as in --sm 86 or --memory 25769803776, not {value!r}")
        settings[option.removeprefix("--")] = int(value)
        arguments = arguments[2:]
    if reason := obstacle():
        sys.exit(reason)
    os.execve(sys.executable, [sys.executable, *arguments], environment(**settings))


if __name__ == "__main__":
    main(sys.argv[1:])
