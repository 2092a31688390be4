"""From the MODEL of a command line to a model and its inputs. Importing this package imports torch."""

from analyzer.cli.models.loader import Call, Loader, load

__all__ = ["Call", "Loader", "load"]
