"""From the MODEL of a command line to a model and its inputs. Importing this package imports torch."""

from analyzer.progress import report_progress

report_progress("importing torch")  # most of a short command's time

from analyzer.cli.models.loader import Loader  # noqa: E402
from analyzer.cli.models.separation import separately  # noqa: E402

__all__ = ["Loader", "separately"]
