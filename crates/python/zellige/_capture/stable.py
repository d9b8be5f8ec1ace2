"""Eager forms of the ops that may order equal elements in any way, which order them as the device does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _sort(self: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return aten.sort.stable(self, stable=True, dim=dim, descending=descending)


def _topk(self: Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    if self.dim() == 0 or not 0 <= k <= self.shape[dim]:
        return aten.topk.default(self, k, dim, largest)
    return tuple(part.narrow(dim, 0, k).contiguous() for part in _sort(self, dim, largest))


STABLE: dict[Any, Callable[..., Any]] = {aten.sort.default: _sort, aten.sort.stable: _sort, aten.topk.default: _topk}
