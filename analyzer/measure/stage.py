"""Real forward passes that leave the model, its inputs and the process as they were."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from analyzer.errors import AnalysisError, ModelError
from analyzer.measure.moving import Mover
from analyzer.trace.fx import runnable
from analyzer.trace.isolation.real_tensors import Guard, OperatorGuard, RealTensors
from analyzer.trace.isolation.sandbox import isolated
from analyzer.trace.isolation.sharded import refuse_sharded
from analyzer.trace.job import Job, as_arguments
from analyzer.trace.outcomes import Failed, Outcome, Settings, WritesWeights
from analyzer.trace.retry import run_until_whole
from analyzer.trace.scopes.calls import Listener, Scopes
from analyzer.trace.scopes.tree import describe_modules
from analyzer.trace.tensors import tensors_in
from analyzer.trace.torch_internals.dispatcher import HigherOrderOperator
from analyzer.trace.torch_internals.modes import dispatch_mode, no_dispatch_modes
from analyzer.trace.torch_internals.objects import children_of, is_compiled, own_tensors, parameters_of
from analyzer.trace.torch_internals.placement import WANTS_CPU_TENSOR
from analyzer.trace.torch_internals.torchscript import is_scripted
from analyzer.trace.weights.bitsandbytes import unpacked_spec
from analyzer.trace.weights.packed import hidden_weights

Listen = Callable[[Scopes], Listener]
_PRODUCT_FUNCTION = re.compile(
    r"linear|conv.*|_*r?matmul_*|(add|bad?d?)?b?mm|einsum|.*attention.*|(lstm|gru|rnn_.*)(_cell)?"
)


class Stage:
    """Runs a model any number of times, each on a fresh copy and from the same random state. Call ``rehearse`` first.

    ``originals`` are the user's modules, and ``model``, ``args`` and ``kwargs`` what the copies are made from.
    """

    def __init__(
        self, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, device: torch.device | None = None
    ) -> None:
        job = Job(model, *as_arguments(inputs, kwargs))
        if not isinstance(model, (nn.Module, torch.export.ExportedProgram)):
            raise AnalysisError(
                f"a real run is measured for a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}; "
                "wrap the call in a module"
            )
        if not isinstance(model, nn.Module):
            examples = None if job.args or job.kwargs else model.example_inputs
            job = Job(runnable(model), *(examples or (job.args, job.kwargs)))
        refuse_sharded(job.tree.objects)
        self.originals = job.tree.objects
        self.modules = describe_modules(job.tree, self.originals)
        self.devices = _devices_of(job)
        self._mover = None
        if device is not None and self.devices != {device}:
            self._mover, self.devices = Mover(job, device), {device}
        self._use(self._mover.moved() if self._mover else job)
        self.dtype: torch.dtype | None = None  # of most of the floating-point products
        self.params: list[int] = []  # elements of each module's own parameters, once lazy ones have a size
        self._settings = Settings(real=True)
        self._guarded = True  # until a rehearsal shows that there is no need

    def rehearse(self, listen: Listen | None = None) -> None:
        """A pass that watches each torch function, to learn how little the later ones must do to stay isolated."""
        try:
            self._rehearse_in_place(listen)
        except ModelError as error:
            if not (self._mover and WANTS_CPU_TENSOR.search(str(error.__cause__))):
                raise
            for job in self._mover.alternatives():
                self._use(job)
                with suppress(ModelError):
                    return self._rehearse_in_place(listen)
            raise

    def _use(self, job: Job) -> None:
        self._job, self.model, self.args, self.kwargs = job, job.model, job.args, job.kwargs

    def _rehearse_in_place(self, listen: Listen | None) -> None:
        guard = run_until_whole(lambda _: self._rehearse_once(listen), self._settings)
        self._guarded = guard.tensors.strayed
        self.dtype = max(guard.products, key=guard.products.__getitem__, default=None)

    def _rehearse_once(self, listen: Listen | None) -> Outcome:
        guard, failure = _Rehearsal(self._tensors()), None
        try:
            with (
                self._pass(guard.tensors, guard, listen, scoped=True) as forward,
                dispatch_mode(OperatorGuard(guard.tensors)),
            ):
                forward()
        except (Failed, WritesWeights) as obstacle:
            failure = obstacle
        return Outcome(guard, self.modules, WritesWeights() if guard.tensors.wrote_weights else failure)

    @contextmanager
    def ready(self, listen: Listen | None = None) -> Iterator[Callable[[], Any]]:
        """Gives a function that runs one pass and nothing else. Without a listener it is not instrumented at all."""
        tensors = self._tensors()
        try:
            with self._pass(tensors, Guard(tensors) if self._guarded else None, listen, scoped=bool(listen)) as forward:
                yield forward
        except Failed as failure:
            raise ModelError(failure.stage, failure.explain(self.modules)) from failure.error

    def _tensors(self) -> RealTensors:
        return RealTensors(self._job.tree, private=self._settings.private_weights)

    def caveats(self) -> list[str]:
        """How the passes differ from the user's own calls, in ways that bear on time."""
        cases: dict[str, Callable[[nn.Module], object]] = {
            "torch.compile is set aside: all times are those of eager execution.": is_compiled,
            "DataParallel is set aside: the model runs on one device.": lambda m: isinstance(m, nn.DataParallel),
            "Modules inside TorchScript or an exported graph cannot be timed apart; their time and work are their "
            "owner's.": lambda m: (is_scripted(m) or _is_exported(m)) and bool(children_of(m)),
            "Lazy modules are initialised anew in each pass; call the model once first to omit that.": _is_lazy,
            "Transformer encoder layers are timed unfused and with their padding, so that their parts show; the plain "
            "latency has torch's fused path wherever that applies.": lambda m: _can_fuse(m) and not self._guarded,
        }
        notes = [note for note, applies in cases.items() if any(map(applies, self.originals))]
        if self._guarded:
            notes.append(
                "The forward pass reaches parameters or buffers from outside the model. Keeping them safe slows each "
                "torch call a little and turns the fused transformer paths off, in the plain latency too."
            )
        return notes

    @contextmanager
    def _pass(
        self, tensors: RealTensors, guard: Guard | None, listen: Listen | None, *, scoped: bool
    ) -> Iterator[Callable[[], Any]]:
        scopes = Scopes(outputs=False)  # or time would go into describing them
        with isolated(self._job, tensors) as sandbox, torch.set_grad_enabled(self._settings.autograd):
            if scoped:
                scopes.attach(sandbox.modules)
                _unfuse(sandbox.modules)
            if listen:
                scopes.listen(listen(scopes))

            def forward() -> Any:
                try:
                    with guard or nullcontext():
                        return sandbox.run()
                except Exception as error:
                    raise scopes.failure(error, sandbox.input_specs) from error

            yield forward
            self.params = self.params or _parameter_sizes(sandbox.modules)
        scopes.check_threads(self.modules)


def _devices_of(job: Job) -> set[torch.device]:
    """The devices of the parameters, buffers and inputs."""
    held = [
        (f"{name}.{key}".lstrip("."), t)
        for name, m in zip(job.tree.names, job.tree.objects)
        for key, t in own_tensors(m)
    ]
    for name, tensor in held:
        if tensor.is_meta and id(tensor) not in job.tree.offloaded:
            raise AnalysisError(
                f"the model has to run for real, but {name!r} is on the meta device and has no values. Build the "
                "model with real weights (random ones will do), or use analyze() for counts alone"
            )
    given = tensors_in((job.args, job.kwargs), objects=True)
    if any(tensor.is_meta for tensor in given):
        raise AnalysisError("the model has to run for real, but an input is on the meta device and has no values")
    return {tensor.device for tensor in (*given, *(tensor for _, tensor in held)) if not tensor.is_meta}


class _Rehearsal(Guard):
    def __init__(self, tensors: RealTensors) -> None:
        super().__init__(tensors)
        self.products: Counter[torch.dtype] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        # Operators such as torch.cond refuse to run under a dispatch mode.
        with no_dispatch_modes() if isinstance(func, HigherOrderOperator) else nullcontext():
            result = super().__torch_function__(func, types, args, kwargs)
        if _PRODUCT_FUNCTION.fullmatch(getattr(func, "__name__", "").partition(".")[0]):
            for tensor in tensors_in(result)[:1]:
                if tensor.is_floating_point():
                    self.products[tensor.dtype] += tensor.numel()
        return result


def _unfuse(modules: list[nn.Module]) -> None:
    """The fused encoder layer never calls its children, and the fused encoder drops padding that the counts include.

    Fused attention stays, as it hides no call: its work is the attention module's own on either path.
    """
    for module in modules:
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _can_fuse(module: nn.Module) -> bool:
    if not isinstance(module, nn.TransformerEncoderLayer) or module.training:
        return False
    return bool(module.activation_relu_or_gelu and getattr(module.self_attn, "batch_first", False))


def _is_exported(module: nn.Module) -> bool:
    """Its children only hold weights, where those of a symbolically traced graph are called."""
    parts = module.modules() if isinstance(module, torch.fx.GraphModule) else ()
    return any(type(part) is nn.Module and not children_of(part) for part in parts)


def _is_lazy(module: nn.Module) -> bool:
    return any(is_lazy(tensor) for _, tensor in own_tensors(module))


def _parameter_sizes(modules: list[nn.Module]) -> list[int]:
    sizes = [sum(unpacked_spec(p).numel for _, p in parameters_of(m).items() if p is not None) for m in modules]
    for index, _, weight in hidden_weights(modules):
        sizes[index] += weight.numel()
    return sizes
