"""The stand-in for each of the user's tensors. A new kind of weight is taken in here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedTensorMixin
from torch.nn.utils.rnn import PackedSequence

from analyzer.notes import NoteKind
from analyzer.trace.devices.carriers import GPU
from analyzer.trace.job import Job
from analyzer.trace.outcomes import Settings
from analyzer.trace.recording import Recording
from analyzer.trace.standins.assumptions import Assumptions
from analyzer.trace.standins.layout import Layout, Storage, dense_layout, layout_of
from analyzer.trace.standins.tensor import StandIn, become, stand_in
from analyzer.trace.standins.values import DATA, known
from analyzer.trace.tensors import CPU, META, is_dense, is_wrapper, own_copy, storages_of
from analyzer.trace.torch_internals.dtensor import around, dtensor_class, local_part
from analyzer.trace.torch_internals.modes import unrecorded
from analyzer.trace.torch_internals.objects import PARAMETER_FLAG, is_transformed
from analyzer.trace.weights.bitsandbytes import is_bitsandbytes
from analyzer.trace.weights.offloaded import Place
from analyzer.trace.weights.quantized import keep_mark

_SNAPSHOT_LIMIT = 1 << 20


class StandInTensors:
    """A twin's value is the user's tensor, which is only read. Meta tensors have none, nor by default parameters."""

    def __init__(self, recording: Recording, settings: Settings, job: Job | None = None) -> None:
        self._settings, self._half_dtype = settings, job and job.half_dtype
        self._offloaded = job.tree.offloaded if job else {}
        given = (*job.args, *job.kwargs.values()) if job else ()
        self._on_host = {id(value.batch_sizes) for value in given if isinstance(value, PackedSequence)}  # torch insists
        self.real_gpu: torch.device | None = None  # one that a tensor of the user's is on
        self.has_weights_on_gpu = False
        self.outsiders: list[Tensor] = []  # twins on the GPU of what a closure or a global holds, such as a teacher
        self._loaded: dict[Place, StandIn] = {}  # the twins of offloaded weights, so that tied ones get the same
        self.assumptions = Assumptions(recording, settings, job.tree.objects if job else ())
        self.is_for_callable = job is not None and job.subject is not None
        self.has_meta = self.has_meta_integers = self.used_rng = False
        self.is_sharded = self.has_gpu_mesh = False
        self.ranks = 1  # in the largest mesh
        self._recording = recording
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the user's tensor
        self._storages: dict[Any, Storage] = {}  # by the user's storage

    def twin(self, tensor: Tensor, is_input: bool = False, *, is_new: bool = False) -> Tensor:
        cls = type(tensor)
        is_plain = cls is nn.Parameter or cls is Tensor
        if cls is StandIn:  # left behind by an earlier analysis
            return stand_in(tensor.standin_layout, Storage(tensor.standin_storage.size, tensor.standin_storage.value))
        if not is_plain and isinstance(tensor, dtensor_class()):
            return self._twin_of_dtensor(tensor, is_input)
        if (not is_plain and isinstance(tensor, UninitializedTensorMixin)) or not is_dense(tensor):
            return own_copy(tensor)
        layout = layout_of(tensor)
        is_parameter = cls is nn.Parameter or (not is_plain and isinstance(tensor, nn.Parameter))
        if layout.device_type == "cuda":
            self.real_gpu, self.has_weights_on_gpu = layout.device, self.has_weights_on_gpu or is_parameter
            layout = layout_of(tensor, CPU) if self._settings.device == "cpu" else layout
        elif self._settings.device == "cuda" and not is_new and self._goes_to_gpu(tensor):
            layout = layout_of(tensor, GPU)
        if self._half_dtype and is_plain and layout.dtype is torch.float32 and not is_new:
            layout = dense_layout(layout.shape, self._half_dtype, layout.device, layout.memory_order)
            storage, self.has_meta = Storage(layout.nbytes), True  # a real run would be of another model
        elif is_plain or not is_wrapper(tensor):
            storage = self._storage_of_dense(tensor, layout, is_parameter, is_input)
            if not is_plain and not is_bitsandbytes(cls):  # whose layers look at the attributes, and not at the class
                self.note_subclass(cls)
        else:
            storage = self._storage_of_wrapper(tensor, layout)
        twin = stand_in(layout, storage, tensor.requires_grad)
        if is_parameter:
            setattr(twin, PARAMETER_FLAG, True)
        if id(tensor) in self._offloaded:
            twin = self._loaded.setdefault(self._offloaded[id(tensor)], twin)
        self._twins[id(tensor)] = tensor, twin
        return twin

    def _twin_of_dtensor(self, tensor: Any, is_input: bool) -> Tensor:
        """What follows from the other ranks' parts cannot be known, so a sharded model is taken as one on meta is."""
        with unrecorded():
            local: Any = self.twin(local_part(tensor), is_input).requires_grad_(False)
            keep_mark(local_part(tensor), local)
            twin = around(local, tensor)
        if isinstance(tensor, nn.Parameter):
            local.standin_storage.value = None
            self.has_weights_on_gpu |= tensor.is_cuda
        self.has_meta = self.is_sharded = True
        self.has_gpu_mesh |= tensor.device_mesh.device_type == "cuda"
        self.ranks = max(self.ranks, tensor.device_mesh.size())
        self._twins[id(tensor)] = tensor, twin
        return twin

    def _goes_to_gpu(self, tensor: Tensor) -> bool:
        return id(tensor) not in self._on_host and (tensor.is_meta or not self._settings.keeps_cpu_tensors)

    def _storage_of_dense(self, tensor: Tensor, layout: Layout, is_parameter: bool, is_input: bool) -> Storage:
        real = tensor.untyped_storage()
        if real in self._storages:
            return self._storages[real]
        storage = self._storages[real] = Storage(real.nbytes())
        if tensor.is_meta:
            self.has_meta = self.has_meta or id(tensor) not in self._offloaded
            if is_input and not (layout.dtype.is_floating_point or layout.dtype.is_complex):
                self.has_meta_integers = True
                if self._settings.assume_ones:
                    storage.value = self.assumptions.ones(layout.dtype, storage.size)
        elif (self._settings.weight_values or not is_parameter) and not (tensor.is_conj() or tensor.is_neg()):
            storage.value = known(real, DATA if is_parameter or (is_input and layout.dtype.is_floating_point) else 0)
        return storage

    def _storage_of_wrapper(self, tensor: Tensor, layout: Layout) -> Storage:
        """A weight that wraps its stored form, as a quantized one does, takes the memory of that form."""
        parts = storages_of(tensor)
        self.has_meta = self.has_meta or not parts or any(part.device == META for part in parts)
        if self._recording.autograd:
            self._recording.note(NoteKind.WRAPPED_WEIGHTS, type(tensor).__name__)
        return Storage(sum(part.nbytes() for part in parts) or layout.nbytes)

    def note_subclass(self, cls: type) -> None:
        self._recording.note(NoteKind.MAY_DIFFER, f"tensors of class {cls.__name__} were taken as plain ones")

    def note_draw(self) -> None:
        self.used_rng = True

    def has_twin(self, tensor: Tensor) -> bool:
        return id(tensor) in self._twins

    def originals(self) -> list[Tensor]:
        """The user's tensors that have a twin, those that the pass reached from outside the sandbox included."""
        return [tensor for tensor, _ in self._twins.values()]

    def adopt(self, tensor: Tensor, *, is_new: bool = False) -> Tensor:
        """The stand-in for a tensor that the model reached from outside the sandbox, or that ``is_new`` from data."""
        if type(tensor) is StandIn or not is_dense(tensor) or is_transformed(tensor):
            return tensor
        if id(tensor) in self._twins:
            return self._twins[id(tensor)][1]
        if type(local_part(tensor)) is StandIn:
            return tensor
        with unrecorded():
            twin: Any = self.twin(tensor, is_new=is_new)
            if twin.is_cuda and not is_new:
                self.outsiders.append(twin)
            value = local_part(twin).standin_storage.value
            if value and value[0].results and value[0].results[0].nbytes() <= _SNAPSHOT_LIMIT:
                value[0].results[0] = value[0].results[0].clone()  # it may be a NumPy array that is about to change
            return twin

    def set_data(self, tensor: Tensor, new: StandIn) -> None:
        """``tensor.data = new``. A lazy layer does this to a parameter that is no stand-in, and only needs a shape."""
        layout = new.standin_layout
        if isinstance(tensor, UninitializedTensorMixin):
            layout = layout_of(new, GPU) if self._settings.device == "cuda" else layout
            with unrecorded():
                tensor.data = torch.zeros((), dtype=layout.dtype, device=tensor.device).expand(layout.shape)
                self._twins[id(tensor)] = tensor, stand_in(layout, Storage(layout.nbytes), tensor.requires_grad)
        else:
            become(self.adopt(tensor), layout, new.standin_storage)  # type: ignore[arg-type]

    def holds(self, storage: Storage) -> bool:
        return storage in list(self._storages.values())

    def release(self, twins: list[Tensor]) -> None:
        ids, storages = set(map(id, twins)), {storage for twin in twins for storage in storages_of(twin)}
        self._twins = {key: pair for key, pair in self._twins.items() if id(pair[1]) not in ids}
        self._storages = {real: storage for real, storage in self._storages.items() if storage not in storages}

    def back_up(self, tensor: Tensor) -> None:
        """A run on stand-ins writes to no real tensor."""

    def close(self) -> None:
        self._twins, self._storages, self._loaded, self.outsiders = {}, {}, {}, []
