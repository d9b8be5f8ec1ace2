"""Ops that make, fill or copy tensors, or that hand elements to Python."""

import math
from typing import Any

import torch
from torch import Tensor

from .._capture.recorded import Recorded
from .._capture.recording import current
from .registry import aten, decomposes, iota


def _filled(size: Any, value: Any, dtype: torch.dtype | None) -> Tensor:
    filled: Tensor = aten.full.default(size, value, dtype=dtype or torch.get_default_dtype())
    return filled


@decomposes(aten.empty)
def empty(size: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _filled(size, 0, dtype)


@decomposes(aten.empty_strided, aten.empty_permuted)
def empty_strided(size: Any, _layout: Any, **options: Any) -> Tensor:
    return empty(size, **options)


@decomposes(aten.empty_like)
def empty_like(self: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return empty(self.shape, dtype or self.dtype)


@decomposes(aten.new_empty, aten.new_empty_strided)
def new_empty(self: Tensor, size: Any, *_stride: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return empty(size, dtype or self.dtype)


@decomposes(aten.full_like)
def full_like(self: Tensor, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _filled(self.shape, value, dtype or self.dtype)


@decomposes(aten.new_full)
def new_full(self: Tensor, size: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _filled(size, value, dtype or self.dtype)


@decomposes(aten.scalar_tensor)
def scalar_tensor(value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _filled([], value, dtype)


def _register_fills(value: int, plain: list[Any], like: list[Any], new: Any) -> None:
    decomposes(*plain)(lambda size, dtype=None, **_: _filled(size, value, dtype))
    decomposes(*like)(lambda self, **options: full_like(self, value, **options))
    decomposes(new)(lambda self, size, **options: new_full(self, size, value, **options))


_register_fills(0, [aten.zeros, aten._efficientzerotensor], [aten.zeros_like, aten.zero], aten.new_zeros)
_register_fills(1, [aten.ones], [aten.ones_like], aten.new_ones)


@decomposes(aten.fill)
def fill(self: Tensor, value: Any) -> Tensor:
    return value.to(self.dtype).expand(self.shape) if isinstance(value, Tensor) else full_like(self, value)


@decomposes(aten.arange)
def arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (*((0, *bounds) if len(bounds) == 1 else bounds), 1)[:3]
    if step == 0 or (end - start) * step < 0:
        raise RuntimeError(f"the step {step} does not lead from {start} to {end}")
    if all(isinstance(bound, (int, torch.SymInt)) for bound in bounds):
        return (iota(-((start - end) // step)) * step + start).to(dtype or torch.int64)
    values = iota(math.ceil((end - start) / step)).double() * step + start
    return values.to(dtype or torch.get_default_dtype())


@decomposes(aten.copy_)
def copy_(self: Tensor, source: Any, _non_blocking: bool = False) -> Tensor:
    current().copy(self, source if isinstance(source, Tensor) else _filled([], source, self.dtype))
    return self


@decomposes(aten.copy)
def copy(self: Tensor, source: Tensor, _non_blocking: bool = False) -> Tensor:
    return fill(self, source)


@decomposes(aten.lift_fresh)
def lift_fresh(self: Tensor) -> Tensor:
    """`torch.tensor` and `from_numpy` have made this tensor out of the dispatcher's sight."""
    return self if isinstance(self, Recorded) else current().elements.lifted(self)


@decomposes(aten.lift_fresh_copy)
def lift_fresh_copy(self: Tensor) -> Tensor:
    return lift_fresh(self).clone()


@decomposes(aten.resize_)
def resize_(self: Tensor, size: Any, **_: Any) -> Tensor:
    current().resize(self, size)
    return self


@decomposes(aten.set_.source_Tensor)
def set_(self: Tensor, source: Tensor) -> Tensor:
    current().rebind(self, source)
    return self


@decomposes(aten._local_scalar_dense)
def item(self: Tensor) -> Any:
    return current().elements.read(self, Tensor.item)


@decomposes(aten.equal)
def equal(self: Tensor, other: Tensor) -> bool:
    return self.shape == other.shape and item((self == other).all())


@decomposes(aten.allclose)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return item(torch.isclose(*args, **kwargs).all())


@decomposes(aten._is_all_true)
def is_all_true(self: Tensor) -> Tensor:
    return self.all()


@decomposes(aten._is_any_true)
def is_any_true(self: Tensor) -> Tensor:
    return self.any()


@decomposes(aten.is_same_size)
def is_same_size(self: Tensor, other: Tensor) -> bool:
    return self.shape == other.shape


@decomposes(aten._assert_async)
def assert_async(self: Tensor, message: str = "an assertion on a tensor failed") -> None:
    current().require(self, message)
