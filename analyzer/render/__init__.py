"""Numbers to rows, and rows to text, files and pages. Plain data comes in; nothing here imports torch."""

import importlib
import random

# rich draws from the global generator as it loads, which would shift the numbers of a script that has seeded it.
_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
