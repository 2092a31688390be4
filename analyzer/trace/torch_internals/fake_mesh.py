"""A device mesh on torch's fake process group, which sends nothing and is no part of the process's own world."""

from __future__ import annotations

import functools
import inspect
import threading
from collections import Counter
from typing import Any

import torch

from analyzer.errors import AnalysisError

_users: Counter[str] = Counter()  # the open blocks that need each group, or the parallel loss
_groups: dict[str, Any] = {}  # torch holds them only weakly
_lock = threading.Lock()
_LOSS = "loss"


def why_no_fake_mesh() -> str | None:
    if not torch.distributed.is_available():
        return "this build of torch has no torch.distributed"
    from torch.distributed.device_mesh import DeviceMesh

    has_group = hasattr(torch._C._distributed_c10d, "FakeProcessGroup")
    if not has_group or "_rank" not in inspect.signature(DeviceMesh.__init__).parameters:
        return f"torch {torch.__version__} cannot make a device mesh without a process group; upgrade it"
    return None


def require_fake_mesh() -> None:
    if reason := why_no_fake_mesh():
        raise AnalysisError(f"tensor parallelism is traced with torch's DTensor, and {reason}")


class fake_mesh:
    """Gives the mesh of ``size`` ranks as its first rank sees it. Its group exists only inside the block.

    The group is known to torch only by its name. So the default group, if there is one, is not used, and the count by
    which a live job names its next group stays the same on all its ranks.
    """

    def __init__(self, size: int, device_type: str) -> None:
        self._size, self._device_type = size, device_type
        self._name: Any = f"flop_analyzer_{size}"  # torch has a type of its own for these

    def __enter__(self) -> Any:
        mesh = _mesh(self._name, self._size, self._device_type)
        with _lock:
            if not _users[self._name]:
                _groups[self._name] = group = _group(self._name, self._size)
                torch._C._distributed_c10d._register_process_group(self._name, group)
            _users[self._name] += 1
        return mesh

    def __exit__(self, *_: object) -> None:
        with _lock:
            _users[self._name] -= 1
            if not _users[self._name]:
                torch._C._distributed_c10d._unregister_process_group(self._name)
                del _groups[self._name]


def _group(name: Any, size: int) -> Any:
    c10d: Any = torch._C._distributed_c10d
    backend = getattr(c10d.FakeProcessGroup, "_create_internal", c10d.FakeProcessGroup)(0, size)
    group, kind = c10d.ProcessGroup(c10d.HashStore(), 0, size), c10d.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device_type in ("cpu", "cuda"):
        group._register_backend(torch.device(device_type), kind, backend)
    group._set_group_name(name)
    return group


@functools.lru_cache(maxsize=64)
def _mesh(name: Any, size: int, device_type: str) -> Any:
    """DTensor's caches hand back the first of equal meshes. The dimension's name keeps ours unequal to the user's."""
    ranks = torch.arange(size, device="cpu")
    mesh = _mesh_class()(device_type, ranks, mesh_dim_names=(name,), _init_backend=False, _rank=0)
    mesh._dim_group_names = [name]
    return mesh


@functools.cache
def _mesh_class() -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    class FakeMesh(DeviceMesh):
        """Torch's own would ask the default group for the rank."""

        def get_rank(self) -> int:
            return 0

        def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
            return 0

    return FakeMesh


def rank_questions() -> list[tuple[Any, str]]:
    """By these, the meta kernel of DTensor's all-to-all asks the default group for the rank, and not the mesh."""
    from torch.distributed.tensor import _collective_utils

    return [(_collective_utils, "get_rank"), (_collective_utils, "get_group_rank")]


class parallel_loss:
    """Torch's ``loss_parallel()``, which by itself stays on after an error, and ends a caller's own when it is left."""

    def __enter__(self) -> None:
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor.parallel import loss

        with _lock:
            is_on = loss.customized_loss_ops.keys() <= DTensor._op_dispatcher._custom_op_handlers.keys()
            self._is_callers = is_on and not _users[_LOSS]
            if not self._is_callers:
                _users[_LOSS] += 1
                loss._enable_custom_loss_ops()

    def __exit__(self, *_: object) -> None:
        from torch.distributed.tensor.parallel import loss

        with _lock:
            if not self._is_callers:
                _users[_LOSS] -= 1
                if not _users[_LOSS]:
                    loss._disable_custom_loss_ops()
