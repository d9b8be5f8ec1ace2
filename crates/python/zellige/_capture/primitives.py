"""The ops that the recorder has and ATen lacks, with what each gives in eager torch."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .recording import current, running

_library = torch.library.Library("zellige", "DEF")


def _primitive(signature: str) -> Callable[[Callable[..., torch.Tensor]], Any]:
    def define(compute: Callable[..., torch.Tensor]) -> Any:
        _library.define(compute.__name__ + signature)
        _library.impl(compute.__name__, compute, "CompositeExplicitAutograd")
        return getattr(torch.ops.zellige, compute.__name__).default

    return define


@_primitive("(SymInt size) -> Tensor")
def iota(size: int) -> torch.Tensor:
    return torch.arange(size)


@_primitive("(SymInt[] size) -> Tensor")
def uniform(size: list[int]) -> torch.Tensor:
    """The numbers that the device will draw."""
    run = running()
    assert run, "only a run has a seed"
    run.draws += 1
    return _native.uniform(run.seed, run.draws, size)


@_primitive("(Tensor index, SymInt size, bool wraps, bool checked) -> Tensor")
def position(index: torch.Tensor, size: int, wraps: bool, checked: bool) -> torch.Tensor:
    outside = index[(index >= size) | (index < (-size if wraps else 0))]
    if len(outside):
        raise IndexError(f"index {int(outside[0])} is out of bounds for a dimension with size {size}")
    return torch.where(index < 0, index + size, index).long()


@_primitive("(Tensor self) -> Tensor")
def recomputation_checkpoint(self: torch.Tensor) -> torch.Tensor:
    return self.clone()


def _segment_shape(src: torch.Tensor, dim: int, size: int) -> list[int]:
    shape = list(src.shape)
    shape[dim] = size
    return shape


@_primitive("(Tensor src, Tensor index, int dim, SymInt size) -> Tensor")
def segment_softmax(src: torch.Tensor, index: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    zeros = src.new_zeros(_segment_shape(src, dim, size))
    weights = (src - zeros.scatter_reduce(dim, index, src, "amax", include_self=False).gather(dim, index)).exp()
    return weights / zeros.scatter_add(dim, index, weights).gather(dim, index)


@_primitive("(Tensor src, Tensor index, int dim, SymInt size, bool largest) -> Tensor")
def segment_arg(src: torch.Tensor, index: torch.Tensor, dim: int, size: int, largest: bool) -> torch.Tensor:
    shape = _segment_shape(src, dim, size)
    best = src.new_zeros(shape).scatter_reduce(dim, index, src, "amax" if largest else "amin", include_self=False)
    members = src.shape[dim]
    positions = torch.arange(members).view(-1, *[1] * (src.dim() - dim % src.dim() - 1))
    winners = torch.where((src == best.gather(dim, index)) | src.isnan(), positions, members)
    return torch.full(shape, members).scatter_reduce(dim, index, winners, "amin")


def _on_device(name: str, **arguments: Any) -> torch.Tensor:
    """torch has no such op, so the capture is given what the device makes of eager torch's arguments."""
    capture = current()
    settings = capture.choices.for_one_part().settings()
    recorder = _native.Recorder(settings)
    recorder.locate(name, *capture.origins.current())
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    given = [
        (key, recorder.input(value) if isinstance(value, torch.Tensor) else value)
        for key, value in arguments.items()
        if value is not None
    ]
    recorder.result(*recorder.call(f"zellige_{name}", given, []))
    return _native.Executable(recorder.finish(), settings).evaluate(tensors)[0]


@_primitive("(Tensor src, int[] ptr, float? ratio, int[]? counts) -> Tensor")
def fps(src: torch.Tensor, ptr: list[int], ratio: float | None, counts: list[int] | None) -> torch.Tensor:
    return _on_device("fps", src=src, ptr=ptr, ratio=ratio, counts=counts)


@_primitive(
    "(Tensor x, Tensor y, int k, float? radius, int[]? ptr_x, int[]? ptr_y, Tensor? batch_x, Tensor? batch_y) -> Tensor"
)
def neighbors(*values: Any) -> torch.Tensor:
    return _on_device("neighbors", **dict(zip("x y k radius ptr_x ptr_y batch_x batch_y".split(), values)))
