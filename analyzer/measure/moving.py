"""A copy of a model and its inputs on another device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from analyzer.errors import AnalysisError
from analyzer.trace.isolation.copying import Copier
from analyzer.trace.isolation.sandbox import Sandbox
from analyzer.trace.job import Job
from analyzer.trace.torch_internals.placement import is_autocast_region, is_operator, set_own_graph

_MOST_TRIALS = 64  # each takes a pass; this covers every choice among six tensors


class Mover:
    """Moves every tensor, but for those that torch takes only on the CPU."""

    def __init__(self, job: Job, device: torch.device) -> None:
        if job.tree.offloaded:
            raise AnalysisError(f"an offloaded model cannot be moved to {device}; leave out device=, or load it whole")
        self._job, self._device = job, device
        self._possible_lengths: dict[int, None] = {}  # ids of tensors, in the order that they were met
        # A graph that was exported on a GPU has its CPU work there on purpose.
        self._keeps_cpu_work = (
            device.type != "cpu"
            and any(map(_exported_graph, job.tree.objects))
            and any(weight.is_cuda for weight in job.model.parameters())
        )

    def moved(self, on_cpu: Collection[int] = ()) -> Job:
        """The job on the device, with the tensors that have these ids on the CPU."""

        def move(tensor: Tensor, is_input: bool) -> Tensor:
            if is_lazy(tensor):
                lazy: Any = type(tensor)
                return lazy(requires_grad=tensor.requires_grad, device=self._device, dtype=tensor.dtype)
            if id(tensor) in copier.batch_sizes or (self._keeps_cpu_work and tensor.is_cpu and not is_input):
                return _on(tensor, tensor.device)
            if tensor.dtype in (torch.int32, torch.int64) and tensor.dim() <= 1 and (is_input or tensor.dim()):
                self._possible_lengths[id(tensor)] = None
            return _on(tensor, torch.device("cpu") if id(tensor) in on_cpu else self._device)

        copier = _PackingCopier(move)
        with torch.inference_mode(False):
            sandbox = Sandbox(self._job, copier)
            for module in copier.modules:
                self._settle(module)
        return Job(sandbox.modules[0], sandbox.args, sandbox.kwargs)

    def alternatives(self) -> Iterator[Job]:
        """Placements to try if the model wants some tensor on the CPU, those that leave the fewest there first.

        Nothing tells the lengths of sequences, which must stay, from labels or token ids, which must not.
        """
        ids = list(self._possible_lengths) if self._device.type != "cpu" else []
        subsets = chain.from_iterable(combinations(ids, size) for size in range(1, len(ids)))
        return map(self.moved, [*islice(subsets, _MOST_TRIALS - 1), ids] if ids else [])

    def _settle(self, module: nn.Module) -> None:
        """Change what a module knows of its device, other than by its tensors."""
        if isinstance(module, nn.RNNBase):  # cuDNN wants the weights in one block, as Module.to leaves them
            type(module).flatten_parameters(module)
        elif isinstance(module, (nn.DataParallel, DistributedDataParallel)):
            vars(module)["device_ids"] = [self._device.index] if self._device.type == "cuda" else []
        elif graph := _exported_graph(module):
            set_own_graph(module, self._moved_graph(graph))

    def _moved_graph(self, graph: fx.Graph) -> fx.Graph:
        """Export writes the device into each call that makes, casts or checks a tensor."""

        def move(value: Any) -> Any:
            if not isinstance(value, torch.device) or (self._keeps_cpu_work and value.type == "cpu"):
                return value
            return self._device

        graph = copy.deepcopy(graph)
        for node in graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)  # type: ignore[assignment,misc]
            if is_autocast_region(node.target):
                node.update_arg(0, move(torch.device(node.args[0])).type)  # type: ignore[arg-type]
        return graph


class _PackingCopier(Copier):
    """Notes the ``batch_sizes`` of each PackedSequence, which are always on the CPU, before they are copied."""

    def __init__(self, twin: Callable[[Tensor, bool], Tensor]) -> None:
        super().__init__(twin)
        self.batch_sizes: set[int] = set()

    def __call__(self, value: Any) -> Any:
        if issubclass(type(value), PackedSequence):
            self.batch_sizes.add(id(value.batch_sizes))
        return super().__call__(value)


def _on(tensor: Tensor, device: torch.device) -> Tensor:
    twin = tensor.detach().to(device)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(twin, tensor.requires_grad)
    return twin.requires_grad_(tensor.requires_grad)


def _exported_graph(module: nn.Module) -> fx.Graph | None:
    """A symbolically traced graph is left out, since a device in it is one that the model's own code names."""
    graph = module.graph if isinstance(module, fx.GraphModule) else vars(module).get("graph")
    targets = (node.target for node in graph.nodes) if isinstance(graph, fx.Graph) else ()
    return graph if any(is_operator(target) or is_autocast_region(target) for target in targets) else None
