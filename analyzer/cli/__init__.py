"""The ``flop-analyzer`` command.

Each subcommand is a module with ``add_arguments(parser)`` and ``run(args) -> int``. None imports torch until it has a
model to build.
"""

from analyzer.cli.app import main

__all__ = ["main"]
