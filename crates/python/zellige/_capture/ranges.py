"""`x[start:end]` with bounds that are tensors, as a mask. Reading the bounds would need a program for each value."""

from typing import Any

import torch
from torch import Tensor

from .bounded import eager
from .recording import Capture
from .tensors import storage_of


def is_run_time_range(index: object) -> bool:
    if not isinstance(index, slice) or index.step is not None:
        return False
    return any(isinstance(bound, Tensor) and bound.dim() == 0 for bound in (index.start, index.stop))


def _mask(rows: Any, index: slice) -> Tensor:
    positions = torch.arange(rows)
    start, stop = (bound if bound is None else bound + (bound < 0) * rows for bound in (index.start, index.stop))
    if start is None or stop is None:
        return positions < stop if start is None else positions >= start
    return (positions >= start) & (positions < stop)


def get_rows(capture: Capture, tensor: Tensor, index: slice) -> Tensor:
    """The result is a copy where torch gives a view, which makes no difference as long as neither is written to."""
    rows = tensor[_mask(tensor.shape[0], index)]
    with torch._C._DisableTorchDispatch():
        capture.frozen |= {storage_of(eager(tensor)), storage_of(eager(rows))}
    return rows


def set_rows(tensor: Tensor, index: slice, value: Any) -> None:
    tensor[_mask(tensor.shape[0], index)] = value
