"""From the MODEL of a command line to a model and its inputs. Importing this package imports torch."""

from analyzer.cli.models.loader import Loader

__all__ = ["Loader"]
