"""After a pass, the share of each parameter that one token used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from torch import Tensor, nn

from analyzer.analysis.experts import Routing, Weight, may_have_experts
from analyzer.trace.dispatch.weight_uses import storage_of
from analyzer.trace.job import Job
from analyzer.trace.recording import Recording
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals import fsdp
from analyzer.trace.torch_internals.dtensor import local_part
from handles import TensorSpec

Held = Sequence[tuple[int, str, Tensor]]  # each weight with its module in the job's tree, and its name


def active_shares(
    job: Job, recording: Recording, copies: Sequence[nn.Module], parameters: Held, hidden: Held
) -> dict[tuple[str, str], Fraction]:
    """By the names of the module and the parameter, for those that are not used whole."""
    names, parents, uses = job.tree.names, job.tree.parents, recording.weight_uses
    read = {use[0] for use in uses} | recording.weights_read_aside
    keys = [id(storage_of(tensor)) for _, _, tensor in parameters]
    unread = [held for held, key in zip(parameters, keys) if key not in read]
    shares = {}
    if unread or hidden:
        calls = recording.scopes.calls
        entered = {call.module for call in calls}
        escaped = {calls[call].module for call, _ in recording.escapes}
        for module, name, tensor in unread:
            # No operator is seen to read a weight that is made or loaded during the pass, or goes to compiled code.
            is_watched = id(storage_of(tensor)) in recording.weights and not job.tree.offloaded
            is_out_of_sight = module in escaped or (not is_watched and (module in entered or job.tracer == "fx"))
            if not is_out_of_sight:
                shares[names[module], name] = Fraction(0)
        for module, name, _ in hidden:  # a packed weight is often in a child that is never called
            if job.tracer != "fx" and entered.isdisjoint((module, parents[module])):
                shares[names[module], name] = Fraction(0)
    if may_have_experts(recording.nodes, uses):
        holders = Counter(keys)
        by_name = {(names[module], name): key for (module, name, _), key in zip(parameters, keys) if holders[key] == 1}
        modules = job.modules(copies, recording.scopes)
        divided = _divided_weights(copies, parameters)
        weights = {
            by_name[module.name, name]: Weight(index, divided.get(by_name[module.name, name], spec))
            for index, module in enumerate(modules)
            for name, spec, _ in module.parameters
            if (module.name, name) in by_name
        }
        routed = Routing(recording.nodes, recording.scopes.calls, modules, weights).shares(uses)
        shares |= {name: routed[key] for name, key in by_name.items() if key in routed}
    return shares


def _divided_weights(copies: Sequence[nn.Module], parameters: Held) -> dict[int, TensorSpec]:
    """Each DTensor as operators read it, by its storage's id: this rank's part, after any gather by FSDP."""
    specs = {id(storage_of(x)): spec_of(local_part(x)) for _, _, x in parameters if local_part(x) is not x}
    for state in filter(None, map(fsdp.state_of, copies if specs else ())):
        for parameter in fsdp.parameters_of_state(state):
            specs[id(storage_of(parameter.sharded_param))] = TensorSpec(fsdp.gathered_shape(parameter))
    return specs
