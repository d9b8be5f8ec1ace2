"""What a recording leaves: a graph, and what binds it to the model's tensors and state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from . import _native
from ._arguments import Pattern, first_part
from ._native import Error
from ._outputs import Outputs
from ._overlap import Transfer
from ._reports import HostWork
from ._room import Room
from ._training import NewState
from ._watch import Guard


class Roles(NamedTuple):
    """`program.rs` reads and explains these fields."""

    inputs: list[int]
    parameters: list[int]
    carried: list[int]
    returns_objects: bool


class Assumptions(NamedTuple):
    """`admission.rs` reads and explains these fields."""

    tensors: list[Tensor]
    names: list[str]
    arguments: list[int]
    replaceable: list[int]
    twins: list[tuple[int, int]]
    followers: list[tuple[int, int]]
    reads_offsets: bool
    pattern: Pattern
    objects: int
    reached: list[Any]
    guards: list[Guard]
    room: Room | None


@dataclass
class Recording:
    graph: _native.Graph
    settings: _native.Settings
    roles: Roles
    assumptions: Assumptions
    # The optimiser's guards depend on its state, so they are made once that is in place.
    further_guards: Callable[[], list[Guard]]
    outputs: Outputs
    new_state: NewState
    # Why it only serves the call that was recorded, if that is so.
    doubt: str | None
    # The custom ops that it lacks, if it is only for planning.
    left_out: set[str]
    overlapped: list[Transfer]
    host_work: list[HostWork]
    # Its graph may depend on how much memory the target's chip has.
    suits_its_chip: bool = False

    @property
    def inputs(self) -> list[Tensor]:
        return [self.assumptions.tensors[position] for position in self.roles.inputs]

    def first_inputs(self, parts: int) -> list[Tensor]:
        """The inputs of a call's first part."""
        return [first_part(tensor, "an input", parts) for tensor in self.inputs]

    def bind(self, executable: _native.Executable) -> _native.Program:
        """The new state must be installed."""
        assumptions = self.assumptions
        for name, tensor in zip(assumptions.names, assumptions.tensors):
            if tensor.is_meta:
                raise Error(f"{name} is a meta tensor, which only inspect and estimate take")
        self.new_state.fill()
        guards = assumptions.guards + self.further_guards()
        return _native.Program(executable, self.roles, assumptions._replace(guards=guards))
