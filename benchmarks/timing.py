"""Time several functions side by side. Only ratios within one comparison mean anything."""

import gc
import statistics
import time


def medians(contenders, *, repeats=5, warmups=1):
    """Median seconds of each function in ``{name: function}``.

    They take turns, and the order rotates, so that a busy spell or a warm cache favours none of them.
    """
    names = list(contenders)
    samples = {name: [] for name in names}
    gc.collect()
    gc.freeze()  # the models and libraries, so that collecting between turns is quick
    for turn in range(warmups + repeats):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()  # or one contender pays for another's garbage
            start = time.perf_counter()
            contenders[name]()
            samples[name].append(time.perf_counter() - start)
    gc.unfreeze()
    return {name: statistics.median(seconds[warmups:]) for name, seconds in samples.items()}


def beside(seconds):
    """One line: the first entry's time, then each other's with its ratio to the first."""
    (name, ours), *peers = seconds.items()
    others = (f"{peer} {theirs * 1e3:,.1f} ms ({theirs / ours:.2f}x)" for peer, theirs in peers)
    return ", ".join([f"{name} {ours * 1e3:,.1f} ms", *others])
