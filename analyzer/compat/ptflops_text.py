"""Numbers and layers in the formats that ptflops prints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import nn

from analyzer.trace.torch_internals.objects import MEMBER_TABLES, children_of

MAC_UNITS = {"GMac": 1e9, "MMac": 1e6, "KMac": 1e3}
PARAM_UNITS = {"B": 1e9, "M": 1e6, "K": 1e3}
_CHOSEN_PARAM_UNITS = {"M": 1e6, "k": 1e3}  # left to choose, ptflops never takes billions, and writes a small k


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    """A count in ``"GMac"``, ``"MMac"`` or ``"KMac"``, by default the largest that fits. Other units leave it whole.

    >>> from analyzer.ptflops import flops_to_string
    >>> flops_to_string(4_121_925_096), flops_to_string(4_121_925_096, "MMac", 1), flops_to_string(55)
    ('4.12 GMac', '4121.9 MMac', '55 Mac')
    """
    return _in_units(flops, units, MAC_UNITS, precision) or f"{flops} Mac"


def params_to_string(params_num: int, units: str | None = None, precision: int = 2) -> str:
    """A number of parameters in ``"B"``, ``"M"`` or ``"K"``, by default in M or k. Other units leave it whole.

    >>> from analyzer.ptflops import params_to_string
    >>> params_to_string(25_557_032), params_to_string(1_500), params_to_string(1_500, "K")
    ('25.56 M', '1.5 k', '1.5 K')
    """
    sizes = _CHOSEN_PARAM_UNITS if units is None else PARAM_UNITS
    return _in_units(params_num, units, sizes, precision) or str(params_num)


def _in_units(number: float, unit: str | None, sizes: Mapping[str, float], precision: int) -> str | None:
    if unit is None:
        unit = next((name for name, size in sizes.items() if number >= size), None)
    return f"{round(number / sizes[unit], precision)} {unit}" if unit is not None and unit in sizes else None


def annotated_repr(modules: Sequence[nn.Module], figures: Callable[[int], str]) -> str:
    """``repr(modules[0])``, with each module's figures before its settings. It is made from shallow copies."""
    twins = {id(module): object.__new__(type(module)) for module in modules}
    for index, module in enumerate(modules):
        state = vars(twins[id(module)])
        state.update(vars(module))
        children = {name: child if child is None else twins[id(child)] for name, child in children_of(module).items()}
        state.update({name: children for name in MEMBER_TABLES if state[name] is children_of(module)})
        state["extra_repr"] = lambda index=index, module=module: f"{figures(index)}, {module.extra_repr()}"
    return repr(twins[id(modules[0])])
