"""Independent figures, which share no code with the analyzer.

MACs are from torch's FlopCounterMode, with formulas for the products that it takes for free. Memory is the profiler's.
"""

import contextlib
import copy
import itertools
import math

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten
MISSING = {
    aten.mv: lambda matrix, vector, **_: 2 * math.prod(matrix),
    aten.addmv: lambda bias, matrix, vector, **_: 2 * math.prod(matrix),
    aten.dot: lambda left, right, **_: 2 * left[0],
}


def _grouped_products():
    """Torch's, and the one that transformers registers for a torch that has none."""
    found = getattr(aten, "_grouped_mm", None), getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return {op: lambda rows, experts, *_, **__: 2 * math.prod(rows) * experts[-1] for op in found if op is not None}


class _NoFastPath(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def _count(model, args, kwargs):
    counter = FlopCounterMode(display=False, custom_mapping=MISSING | _grouped_products())
    counter.mod_tracker = _Untracked()  # its hooks fail on views of parameters under no_grad
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _NoFastPath(), counter:
        model(*args, **kwargs)
    return counter.get_total_flops() // 2


class _Untracked(contextlib.nullcontext):
    parents = ("Global",)


def reference_macs(model, args, kwargs):
    """For real if the weights are. Else on meta, or failing that on fake tensors, for which models skip mask checks."""
    if not any(tensor.is_meta for tensor in itertools.chain(model.parameters(), model.buffers())):
        return _count(model, args, kwargs)
    # The meta kernel of the grouped product takes no other dtype.
    dtype = torch.bfloat16 if any("experts" in name for name, _ in model.named_modules()) else None
    model = copy.deepcopy(model).to(dtype)

    def to_meta(tensor):
        return tensor.to("meta", dtype if tensor.is_floating_point() else None)

    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    unmasked = {name: value for name, value in kwargs.items() if name != "attention_mask"}
    with contextlib.suppress(Exception):
        return _count(model, args, unmasked)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return _count(model, *tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs)))


def allocated(run):
    """The most bytes that ``run`` has allocated on the CPU at one time, from the profiler's record."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        run()
    events = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
