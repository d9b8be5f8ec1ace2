"""The ways in which elements cross between Python and a recording."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from .._native import Error, Slot
from .._reports import HostWork
from .._watch.places import is_array
from .recorded import Bounded, outlived
from .run import unseen

if TYPE_CHECKING:
    from .recording import Capture

Result = TypeVar("Result")

# A few single values choose a size or a branch. More than this at one place are a loop over a tensor.
_MOST_CHOICES = 8


@dataclass
class _Mirror:
    """Host memory that torch would share between a tensor and a NumPy array. A write to either is copied across."""

    tensor: Tensor
    memory: Tensor
    # What the memory held when the two last agreed.
    agreed: Tensor
    is_seen: Callable[[], bool]


class Elements:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        # By the slot that owns the tensor's elements.
        self._mirrors: dict[Slot, list[_Mirror]] = {}
        # By module path and line, how many values were read that are not constants.
        self._values_read: Counter[tuple[str, str]] = Counter()
        self._places_of_arrays: set[tuple[str, str]] = set()

    def read(self, tensor: Tensor, use: Callable[[Tensor], Result]) -> Result:
        """Computes the elements, for Python to use. The device checks that each call has the same."""
        capture = self._capture
        if capture.is_over:
            raise outlived()
        with capture.located("read"):
            slot = capture.slot(tensor)
            elements = capture.recorder.assume(slot)
            if elements is None:
                raise Error("the model reads a value that depends on a meta tensor or a vertex's shards, and has none")
        with unseen():
            if not capture.recorder.is_constant(slot):
                self._count_read(elements.numel())
            return use(elements)

    def _count_read(self, values: int) -> None:
        origin = self._capture.origin
        place = origin.label, f"{origin.file}:{origin.line}"
        self._values_read[place] += values
        if values > 1:
            self._places_of_arrays.add(place)

    def host_work(self) -> list[HostWork]:
        """The places where Python took a whole tensor, or many single values."""
        return [
            HostWork(*place, values)
            for place, values in self._values_read.items()
            if values > _MOST_CHOICES or place in self._places_of_arrays
        ]

    def peek(self, tensor: Tensor, most_elements: int = sys.maxsize) -> Tensor | None:
        """The elements for a choice that is right whatever they are, or that is guarded in another way.

        There are none if the host would have to compute more than `most_elements`, or if a meta tensor is behind them.
        """
        with self._capture.located("read"):
            return self._capture.recorder.peek(self._capture.slot(tensor), most_elements)

    def shown(self, tensor: Tensor, show: Callable[[Tensor], str]) -> str:
        """Text that only goes to the screen or a log decides nothing, so it is not guarded."""
        capture = self._capture
        if capture.is_over or capture.is_in_an_op:
            return f"tensor(..., dtype={tensor.dtype})"
        if not capture.watch.is_muted:
            return self.read(tensor, show)
        elements = self.peek(tensor)
        with unseen():
            if elements is not None and isinstance(tensor, Bounded):
                elements = elements.view([_hint(size) for size in tensor._sizes])
            return "tensor(...)" if elements is None else show(elements)

    def as_array(self, tensor: Tensor) -> Any:
        memory, array = self.read(tensor, lambda elements: (elements, elements.numpy()))
        alive = weakref.ref(array)
        self._mirror(tensor, memory, lambda: alive() is not None)
        return array

    def lifted(self, tensor: Tensor) -> Tensor:
        """A tensor that `torch.tensor` or `from_numpy` has made out of the dispatcher's sight."""
        constant = self._capture.constant(tensor)
        with unseen():
            if not tensor.untyped_storage().resizable() and "numpy" in sys.modules and tensor.dtype != torch.bfloat16:
                self._mirror(constant, tensor, lambda: self._has_array(tensor))
        return constant

    def _has_array(self, memory: Tensor) -> bool:
        with unseen():
            own = memory.numpy()
        arrays = [*self._capture.watch.arrays, *filter(is_array, _local_values())]
        return any(array is not own and sys.modules["numpy"].may_share_memory(array, own) for array in arrays)

    def _mirror(self, tensor: Tensor, memory: Tensor, is_seen: Callable[[], bool]) -> None:
        owner = self._capture.recorder.owner(self._capture.slot(tensor))
        with unseen():
            self._mirrors.setdefault(owner, []).append(_Mirror(tensor, memory, memory.clone(), is_seen))

    def before_read(self, slot: Slot) -> None:
        if self._mirrors:
            self._bring_in(self._capture.recorder.owner(slot))

    def bring_all_in(self) -> None:
        for owner in list(self._mirrors):
            self._bring_in(owner)

    def _bring_in(self, owner: Slot) -> None:
        capture = self._capture
        for mirror in self._mirrors.get(owner, ()):
            with unseen():
                has_changed = mirror.memory.numpy().tobytes() != mirror.agreed.numpy().tobytes()
                mirror.agreed = mirror.memory.clone() if has_changed else mirror.agreed
            if has_changed:
                capture.copy(mirror.tensor, capture.constant(mirror.agreed))

    def after_write(self, slot: Slot) -> None:
        mirrors = self._mirrors.get(self._capture.recorder.owner(slot), []) if self._mirrors else []
        mirrors[:] = [mirror for mirror in mirrors if mirror.is_seen()]
        for mirror in mirrors:
            self.read(mirror.tensor, lambda elements: mirror.memory.copy_(mirror.agreed.copy_(elements)))  # noqa: B023


def _hint(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.hint


def _local_values() -> Iterator[Any]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield from list(frame.f_locals.values())
        frame = frame.f_back


def is_unread_memory(error: Exception) -> bool:
    """Whether torch or an extension has reached for the memory of a recorded tensor."""
    return any(text in str(error) for text in ("data is not allocated", "Cannot access data pointer"))


def has_tensors(items: Any) -> bool:
    if isinstance(items, (list, tuple)):
        return any(map(has_tensors, items))
    return isinstance(items, (Tensor, torch.SymInt))


def stacked(items: Any) -> Tensor:
    """Nested lists of numbers and tensors as one tensor. torch would read the memory of each tensor."""
    if isinstance(items, Tensor):
        return items.detach().reshape(())
    if isinstance(items, torch.SymInt):
        size: Any = items
        return torch.full((), size, dtype=torch.long)
    return torch.stack([stacked(item) for item in items]) if has_tensors(items) else torch.tensor(items)
