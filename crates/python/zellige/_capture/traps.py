"""Floating-point exceptions, as conditions that the device checks after each op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# An infinity that one of these makes from finite operands comes from a division by zero.
_DIVISIONS = {"div", "reciprocal", "rsqrt", "floor_divide", "log", "log2", "log10", "log1p", "addcdiv", "atanh"}


def _has(property_: Callable[[Tensor], Tensor], values: Any) -> Tensor:
    """Whether any float among some tensors and numbers has a property."""
    found = torch.zeros((), dtype=torch.bool)
    for leaf in tree_leaves(values):
        if isinstance(leaf, float) or isinstance(leaf, Tensor) and leaf.is_floating_point():
            found = found | property_(torch.as_tensor(leaf)).any()
    return found


class Trap:
    """Looks at an op's operands before it runs, since it may overwrite them."""

    def __init__(self, name: str, operands: Any) -> None:
        faults = {"made a NaN": torch.isnan}
        if name.rstrip("_") in _DIVISIONS:
            faults["divided by zero"] = torch.isinf
        self._faults = [(fault, shows, _has(shows, operands)) for fault, shows in faults.items()]

    def conditions(self, results: Any) -> list[tuple[Tensor, str]]:
        return [
            (had | ~_has(shows, results), f"floating-point exception: the op {fault}")
            for fault, shows, had in self._faults
        ]
