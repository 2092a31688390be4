"""A GPU with round figures, and what small functions ask of it."""

from collections import defaultdict

import torch

from analyzer import Gpu
from analyzer.estimator import job_for
from analyzer.predict.speed import fitted
from analyzer.predict.speed.chip import chip_of
from analyzer.predict.speed.rates import Family
from analyzer.predict.speed.tasks import tasks_of
from analyzer.predict.speed.timeline import Machine
from analyzer.predict.training import Training
from analyzer.trace import trace
from handles.registry import as_cost
from tests.predict.fusion.passes import Function

SMS, L2 = 10, 2**20
PEAKS = {"float32": 1.28e12, "tf32": 10e12, "float16": 20e12, "bfloat16": 20e12, "int8": 40e12}  # at 1 GHz
BANDWIDTH = 100e9


def card(**changes):
    figures = {"capability": 8.0, "peak_flops": PEAKS, "bandwidth": BANDWIDTH, "sms": SMS, "l2_cache": L2}
    return Gpu("card", **{"memory": "64GiB"} | figures | changes)


CHIP = chip_of(card())


def ideal(*, overlap=1, start_us=0, launch_us=1, family=None):
    """The card, with kernels that reach its datasheet."""
    gpu = card(efficiency={"tensor": 1, "float32": 1, "memory": 1}, launch_us=launch_us)
    shared = fitted.SHARED | {"overlap": overlap, "microseconds to start a kernel": start_us}
    return Machine(gpu, CHIP, defaultdict(lambda: family or Family()), shared)


def floats(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def halves(*shape):
    return floats(*shape, dtype=torch.float16)


def ids(*shape):
    return floats(*shape, dtype=torch.int64)


def tasks(model, *tensors, backward=False, gpu=None, handles=None):
    """``model`` is a module, or a function whose tensors of floating point are trained."""
    model, tensors = (model, tensors) if isinstance(model, torch.nn.Module) else (Function(model, tensors), ())
    gpu = gpu or card()
    job = job_for(model, tensors, gpu=gpu, training=Training(None) if backward else None, handles=handles)
    graph = trace(job)

    def cost_of(op):
        return as_cost(graph.formulas[op](op)) if op in graph.formulas else job.handles.cost(op)

    return tasks_of(graph.lifetimes, chip_of(gpu, graph.lifetimes.tf32), cost_of)


def demands(model, *tensors, **options):
    return [demand for task in tasks(model, *tensors, **options) for demand in task.work.demands]


def backward_demands(operator, model, *tensors):
    """Of one operator, without the loss and the casts and sums around it."""
    found = tasks(model, *tensors, backward=True)
    return [d for task in found if (task.operator, task.phase) == (operator, "backward") for d in task.work.demands]


def total(found, amount):
    return sum(getattr(demand, amount) for demand in found)
