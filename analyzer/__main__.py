"""``python -m analyzer``: the same as ``flop-analyzer``."""

import sys

from analyzer.cli import main

if __name__ == "__main__":
    sys.exit(main())
