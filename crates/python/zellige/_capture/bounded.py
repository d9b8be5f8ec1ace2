"""Tensors whose size depends on data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .._native import Slot
from .sizes import Node

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Bounded(torch.Tensor):
    """An eager tensor that shows the model symbolic sizes, so that every use of them is seen."""

    eager: torch.Tensor
    slot: Slot
    sizes: list[Any]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Bounded], eager: torch.Tensor, slot: Slot, sizes: list[Any]) -> Bounded:  # noqa: PYI034
        wrapper: Bounded = torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, eager.shape, dtype=eager.dtype, dispatch_sizes_strides_policy="sizes"
        )
        wrapper.become(eager, slot, sizes)
        return wrapper

    def become(self, eager: torch.Tensor, slot: Slot, sizes: list[Any]) -> None:
        self.eager = eager
        self.slot = slot
        self.sizes = sizes

    def dense_strides(self) -> list[Any]:
        """Strides without gaps, in the order of the eager tensor's."""
        axes = range(len(self.sizes))
        order = axes if self.eager.is_contiguous() else sorted(axes, key=lambda axis: -self.eager.stride()[axis])
        strides: list[Any] = [1] * len(self.sizes)
        stride = 1
        for axis in reversed(order):
            strides[axis] = stride
            stride = stride * self.sizes[axis]
        return strides

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with torch._C._DisableTorchDispatch():
            return repr(self.eager)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside a capture, the tensor is the eager one."""
        if op in QUERIES:
            return QUERIES[op](*args)
        return op(*eager(args), **eager(kwargs or {}))


def eager(value: Any) -> Any:
    """Arguments as eager torch takes them. Nothing is guarded."""
    if isinstance(value, Bounded):
        return value.eager
    if isinstance(value, SYMBOLIC):
        node: Node = value.node
        return node.exact() if node.is_bool() else node.hint
    if isinstance(value, (list, tuple)):
        return [eager(item) for item in value]
    if isinstance(value, dict):
        return {name: eager(item) for name, item in value.items()}
    return value


def _is_contiguous(tensor: Bounded, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    return tensor.eager.is_contiguous(memory_format=memory_format)


# What torch asks about a tensor's shape. A question without `sym_` wants plain integers, which are then guarded.
_ANSWERS: dict[str, Callable[..., Any]] = {
    "dim": lambda tensor: len(tensor.sizes),
    "is_contiguous": _is_contiguous,
    "is_non_overlapping_and_dense": lambda tensor: True,
    "is_strides_like_format": lambda tensor, memory_format: False,
    "numel": lambda tensor: int(math.prod(tensor.sizes)),
    "size": lambda tensor: [int(size) for size in tensor.sizes],
    "storage_offset": lambda tensor: 0,
    "stride": lambda tensor: [int(stride) for stride in tensor.dense_strides()],
    "sym_is_contiguous": _is_contiguous,
    "sym_numel": lambda tensor: math.prod(tensor.sizes),
    "sym_size": lambda tensor: tensor.sizes,
    "sym_storage_offset": lambda tensor: 0,
    "sym_stride": Bounded.dense_strides,
}

QUERIES = {
    getattr(packet, overload): answer
    for name, answer in _ANSWERS.items()
    if (packet := getattr(aten, name, None))
    for overload in packet.overloads()
    if overload in ("default", "memory_format")
}
