"""Real forward passes that leave the model, its inputs and the process as they were."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from analyzer.errors import AnalysisError
from analyzer.trace import as_arguments
from analyzer.trace.describe import spec_of, tensors_in
from analyzer.trace.functions import Guard
from analyzer.trace.modes import no_dispatch_modes
from analyzer.trace.modules import describe_modules, walk
from analyzer.trace.process import RandomState, collected_warnings, compiler, uncompiled
from analyzer.trace.sandbox import RealTensors, Sandbox
from analyzer.trace.scopes import Listener, Scopes
from analyzer.trace.scripted import is_scripted
from analyzer.trace.signals import WritesWeights, wants_autograd

_PRODUCT = re.compile(r"linear|conv.*|_*r?matmul_*|(add|bad?d?)?b?mm|einsum|.*attention.*|(lstm|gru|rnn_.*)(_cell)?")


class Stage:
    """Runs a model any number of times, each on a fresh copy and from the same random state. Call ``rehearse`` first.

    ``originals`` are the user's modules, and ``model``, ``args`` and ``kwargs`` what the copies are made from.
    """

    def __init__(
        self, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, device: torch.device | None = None
    ) -> None:
        self.args, self.kwargs = as_arguments(inputs, kwargs)
        if isinstance(model, torch.export.ExportedProgram):
            if not self.args and not self.kwargs and model.example_inputs:
                self.args, self.kwargs = model.example_inputs
            with collected_warnings():  # about how torch itself rebuilds the module
                model = model.module()
        if not isinstance(model, nn.Module):
            what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
            raise AnalysisError(f"the model must be a torch.nn.Module or an ExportedProgram, not {what}")
        self._tree = walk(model)
        self.originals = self._tree.objects
        self.modules = describe_modules(self._tree, self.originals)
        self.devices = self._survey()
        if device is not None and self.devices != {device}:
            self._move(device)
        self.model = self._tree.objects[0]
        self.dtype: torch.dtype | None = None  # of most of the floating-point products
        self.params: list[int] = []  # elements of each module's own parameters, once lazy ones have a size
        self._private = any(map(is_scripted, self.originals))  # no guard sees what TorchScript writes
        self._autograd = self._guarded = False

    def rehearse(self, listen: Callable[[Scopes], Listener] | None = None) -> None:
        """A pass that watches each torch function, to learn how little the later ones must do to stay isolated."""
        while True:
            guard = _Rehearsal(_Tensors(self._tree, private=self._private))
            try:
                with self._pass(guard.tensors, guard, listen, scoped=True) as forward:
                    forward()
            except WritesWeights:
                pass
            except AnalysisError as error:
                if not guard.wrote:
                    if self._autograd or not wants_autograd(error.__cause__):
                        self._guarded = True  # nothing is known of what would have followed
                        raise
                    self._autograd = True
                    continue
            if not guard.wrote:
                break
            self._private = True
        self._guarded = guard.tensors.strayed
        self.dtype = max(guard.products, key=guard.products.__getitem__, default=None)

    @contextmanager
    def ready(self, listen: Callable[[Scopes], Listener] | None = None) -> Iterator[Callable[[], Any]]:
        """Gives a function that runs one pass and nothing else. Without a listener it is not instrumented at all."""
        tensors = _Tensors(self._tree, private=self._private)
        with self._pass(tensors, Guard(tensors) if self._guarded else None, listen, scoped=bool(listen)) as forward:
            yield forward

    def caveats(self) -> list[str]:
        """How the passes differ from the user's own calls, in ways that bear on time."""
        cases: dict[str, Callable[[nn.Module], object]] = {
            "torch.compile is set aside: all times are those of eager execution.": _is_compiled,
            "DataParallel is set aside: the model runs on one device.": lambda m: isinstance(m, nn.DataParallel),
            "Modules inside TorchScript or an exported graph cannot be timed apart; their time and work are their "
            "owner's.": lambda m: (is_scripted(m) or _is_exported(m)) and bool(m._modules),
            "Lazy modules are initialised anew in each pass; call the model once first to omit that.": _lazy_tensors,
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
        self, tensors: _Tensors, guard: Guard | None, listen: Callable[[Scopes], Listener] | None, *, scoped: bool
    ) -> Iterator[Callable[[], Any]]:
        scopes = Scopes()
        with torch.inference_mode(False), no_dispatch_modes(), RandomState(), uncompiled():
            with torch._C.DisableTorchFunction():
                sandbox = Sandbox(self._tree, self.args, self.kwargs, tensors, tensors)
            tensors.admit(tensor for module in sandbox.modules for tensor in _lazy_tensors(module))
            inputs = tuple(map(spec_of, sandbox.inputs))
            if scoped:
                scopes.attach(sandbox.modules)
                scopes.outputs = dict.fromkeys(range(len(sandbox.modules)), ())  # or time goes into describing them
                scopes.listeners += [listen(scopes)] if listen else []
                _unfuse(sandbox.modules)

            def forward() -> Any:
                try:
                    with guard or nullcontext():
                        return sandbox.modules[0](*sandbox.args, **sandbox.kwargs)
                except Exception as error:
                    raise AnalysisError(f"forward failed in {scopes.explain(error, self.modules, inputs)}") from error

            try:
                with sandbox, torch.set_grad_enabled(self._autograd):
                    yield forward
                self.params = self.params or _parameter_sizes(sandbox.modules)
            finally:
                scopes.listeners.clear()
                torch.clear_autocast_cache()  # it would keep a cast of every copy's weights
        scopes.check_threads(self.modules)

    def _survey(self) -> set[torch.device]:
        """The devices of the parameters, buffers and inputs."""
        places = [
            (f"{name}.{key}".lstrip("."), tensor)
            for name, module in zip(self._tree.names, self._tree.objects)
            for table in (module._parameters, module._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]
        for name, tensor in places:
            if tensor.is_meta:
                raise AnalysisError(
                    f"the model has to run for real, but {name!r} is on the meta device and has no values. Build the "
                    "model with real weights (random ones will do), or use analyze() for counts alone"
                )
        given = tensors_in((self.args, self.kwargs), objects=True)
        if any(tensor.is_meta for tensor in given):
            raise AnalysisError("the model has to run for real, but an input is on the meta device and has no values")
        return {tensor.device for tensor in (*given, *(tensor for _, tensor in places))}

    def _move(self, device: torch.device) -> None:
        def moved(tensor: Tensor) -> Tensor:
            twin = tensor.detach().to(device)
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(twin, tensor.requires_grad)
            return twin.requires_grad_(tensor.requires_grad)

        with torch.inference_mode(False):
            sandbox = Sandbox(self._tree, self.args, self.kwargs, moved, moved)
            for module in sandbox.modules:
                if isinstance(module, nn.RNNBase):  # cuDNN wants the weights in one block, as Module.to leaves them
                    type(module).flatten_parameters(module)
        self._tree = self._tree._replace(objects=sandbox.modules)
        self.args, self.kwargs, self.devices = sandbox.args, sandbox.kwargs, {device}


class _Tensors(RealTensors):
    strayed = False  # the model used a tensor of the user's that it did not reach through its copy

    def admit(self, own: Iterable[Tensor]) -> None:
        """Tensors of the sandbox that were made another way: a lazy one is soon a parameter like any user's."""
        self._twins.update((id(tensor), (tensor, tensor)) for tensor in own)

    def redirect(self, tensor: Tensor) -> Tensor:
        twin = super().redirect(tensor)
        self.strayed = self.strayed or twin is not tensor
        return twin


class _Rehearsal(Guard):
    tensors: _Tensors

    def __init__(self, tensors: _Tensors) -> None:
        super().__init__(tensors)
        self.products: Counter[torch.dtype] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if _PRODUCT.fullmatch(getattr(func, "__name__", "").partition(".")[0]):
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


def _is_compiled(module: nn.Module) -> bool:
    if compiler() is None:
        return False
    forward = module.__dict__.get("forward") or type(module).__dict__.get("forward")
    compiled = module.__dict__.get("_compiled_call_impl") is not None or hasattr(forward, "get_compiler_config")
    return compiled or isinstance(module, compiler().OptimizedModule)


def _is_exported(module: nn.Module) -> bool:
    """Its children only hold weights, where those of a symbolically traced graph are called."""
    parts = module.modules() if isinstance(module, torch.fx.GraphModule) else ()
    return any(type(part) is nn.Module and not part._modules for part in parts)


def _lazy_tensors(module: nn.Module) -> list[Tensor]:
    tensors = (tensor for table in (module._parameters, module._buffers) for _, tensor in table.items())
    return [tensor for tensor in tensors if tensor is not None and is_lazy(tensor)]


def _parameter_sizes(modules: list[nn.Module]) -> list[int]:
    return [sum(spec_of(p).numel for _, p in module._parameters.items() if p is not None) for module in modules]
