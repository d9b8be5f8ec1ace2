"""Which slot of the recorder each eager tensor stands for."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._native import Error, Recorder, Slot
from .bounded import Bounded
from .sizes import symbolic
from .sparse import Sparse


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_dense(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, Sparse) and tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested


def place_of(tensor: torch.Tensor) -> Hashable:
    """Tensors in one place have the same elements. autograd makes such aliases without telling anyone."""
    if not is_dense(tensor):
        raise Error("this is only supported for dense tensors on the CPU")
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@dataclass
class External:
    """A tensor that the capture did not make, and that each call reads anew."""

    tensor: torch.Tensor
    name: str
    is_argument: bool = False
    # The earlier external that this is the same tensor as.
    twin: int | None = None


class Tensors:
    def __init__(self, recorder: Recorder, seed: torch.Tensor) -> None:
        self.recorder = recorder
        self.externals: list[External] = []
        # The positions in `externals` of the graph's inputs and of its parameters, of which the seed is the first.
        self.inputs: list[int] = []
        self.parameters = {0: 0}
        self.has_bounded = False
        self._declared: dict[Hashable, int] = {}
        self._slots: dict[Hashable, Slot] = {}
        # A weak reference lets the elements go, and keeps the storage's address from being used again.
        self._made: dict[int, StorageWeakRef] = {}
        self._owners: dict[Slot, torch.Tensor] = {}
        self._backups: dict[Slot, torch.Tensor] = {}
        self.declare(seed, "random_state")

    def declare(self, tensor: torch.Tensor, name: str, is_argument: bool = False) -> int:
        """Adds an external, and returns its position. It only enters the graph if an op uses it."""
        position = len(self.externals)
        first = self._declared.setdefault(place_of(tensor), position) if is_dense(tensor) else position
        self.externals.append(External(tensor, name, is_argument, None if first == position else first))
        return position

    def is_declared(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, Bounded) and is_dense(tensor) and place_of(tensor) in self._declared

    def slot(self, tensor: torch.Tensor) -> Slot:
        if isinstance(tensor, Bounded):
            return tensor.slot
        place = place_of(tensor)
        if place not in self._slots:
            self._slots[place] = self._admit(tensor, place)
        return self._slots[place]

    def _admit(self, tensor: torch.Tensor, place: Hashable) -> Slot:
        if place not in self._declared:
            if storage_of(tensor) in self._made:
                raise Error("a tensor was made from another's storage, by something that is not an ATen op")
            self.declare(tensor, f"tensor {len(self.externals)}")
        position = self._declared[place]
        external = self.externals[position]
        if external.is_argument:
            self.inputs.append(position)
            slot = self.recorder.input(tensor)
        else:
            slot = self.recorder.state(self._parameter_at(position), tensor)
            self._owners[slot] = tensor
        return slot

    def _parameter_at(self, position: int) -> int:
        if position not in self.parameters:
            external = self.externals[position]
            self.parameters[position] = self.recorder.parameter(external.name, external.tensor)
        return self.parameters[position]

    def parameter(self, tensor: torch.Tensor, name: str) -> int:
        """The position among the graph's parameters of a tensor that outlives the call."""
        position = self._declared.get(place_of(tensor))
        return self._parameter_at(self.declare(tensor, name) if position is None else position)

    def is_known(self, tensor: torch.Tensor) -> bool:
        return place_of(tensor) in self._slots

    def bind(self, tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
        """Makes an eager tensor stand for a slot, and returns what the model should see."""
        if (storage := storage_of(tensor)) not in self._made:
            self._made[storage] = StorageWeakRef(tensor.untyped_storage())
        sizes = self.sizes(slot)
        if not all(isinstance(size, int) for size in sizes):
            self.has_bounded = True
            return Bounded(tensor, slot, sizes)
        self._slots[place_of(tensor)] = slot
        return tensor

    def sizes(self, slot: Slot) -> list[Any]:
        return [symbolic(self.recorder, length) for length in self.recorder.shape(slot)]

    def before_write(self, slot: Slot) -> None:
        """Keeps the elements of the user's tensor that eager torch is about to change."""
        owner = self.recorder.owner(slot)
        if owner in self._owners and owner not in self._backups:
            self._backups[owner] = self._owners[owner].detach().clone()

    def restore(self) -> None:
        for owner, backup in self._backups.items():
            self._owners[owner].data.copy_(backup)
