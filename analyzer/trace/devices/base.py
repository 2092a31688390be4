"""The questions that a device answers, with the answers that hold for most."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from analyzer.trace.torch_internals.dispatcher import attention_kernel_choice
from analyzer.trace.torch_internals.modes import no_function_modes, no_python_dispatch
from handles import Op


class Device:
    def fuses_attention(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether ``scaled_dot_product_attention`` has a fused kernel for these arguments. No value is read."""
        with no_python_dispatch(), no_function_modes():
            try:
                return attention_kernel_choice(*args, **kwargs) > 0
            except RuntimeError:
                return False

    def attention_choice(self, args: tuple, kwargs: dict[str, Any]) -> Hashable:
        """All that decides how that call runs, besides its arguments."""
        return self.fuses_attention(args, kwargs)

    def kernel_settings(self) -> Hashable:
        """The settings of the process that decide which kernels a convolution or a recurrent layer runs."""
        return None

    def recurrent_dtype_under_autocast(self, given: torch.dtype) -> torch.dtype | None:
        """The dtype of a fused recurrent kernel that cannot run on stand-ins to tell it. None if there is none."""
        return None

    def correct_meta_result(self, name: str, arguments: dict[str, Any], result: Any) -> Any:
        """Torch's meta kernels describe CUDA's results. This gives the device's own, where they differ."""
        return result

    def own_pieces(self, name: str, arguments: dict[str, Any]) -> Any:
        """Run a composite operator, if the device takes it apart otherwise than the CPU does. Else give None."""
        return None

    def workspace(self, op: Op, arguments: dict[str, Any], contiguous: bool) -> int:
        """Bytes that the kernel takes for itself while it runs. ``contiguous`` describes its result."""
        return 0

    def save_random_state(self) -> Callable[[], object]:
        """A function that puts the device's global generators back as they are now."""
        return lambda: None
