"""Finds writes whose result in eager torch depends on the order of its loops, such as `x -= x[:, :1]`."""

from typing import Any

import torch
from torch import Tensor

from .schemas import Schema


def written_by_elements(op: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an op writes element by element, while it still reads its operands."""
    if torch.Tag.pointwise not in op.tags and op is not torch.ops.aten.copy_.default:
        return None
    written: Tensor | None = kwargs[schema.outs[0]] if schema.outs else args[0] if schema.writes_self else None
    return written


def _span(meta: Tensor) -> range:
    first = int(meta.storage_offset())
    return range(first, first + 1 + sum((size - 1) * stride for size, stride in zip(meta.shape, meta.stride())))


def _addresses(meta: Tensor) -> Tensor:
    span = _span(meta)
    return torch.arange(span.start, span.stop, device="cpu").as_strided(meta.shape, meta.stride())


def reads_what_was_written(target: Tensor, operand: Tensor) -> bool:
    """Whether a loop over the target, in the order of its addresses, reads an element after it has replaced it.

    Both are meta tensors, and stand for views of one tensor.
    """
    sizes = zip(reversed(operand.shape), reversed(target.shape))
    if not target.numel() or operand.dim() > target.dim() or any(own not in (1, size) for own, size in sizes):
        return False
    operand = operand.expand(target.shape)
    written, read = _span(target), _span(operand)
    is_ahead = operand.stride() == target.stride() and read.start >= written.start
    if is_ahead or read.stop <= written.start or written.stop <= read.start:
        return False
    targets, sources = _addresses(target), _addresses(operand)
    return bool(torch.isin(sources[sources < targets], targets.flatten()).any())
