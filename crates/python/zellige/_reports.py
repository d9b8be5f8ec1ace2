"""The figures of a call and of a remedy. `reports.rs` makes these."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Activity:
    """What the chips did in a call. A number in a name is the bits of the elements."""

    multiply_adds_16: int
    multiply_adds_32: int
    multiply_adds_64: int
    vector_operations_16: int
    vector_operations_32: int
    vector_operations_64: int
    instructions: int
    memory_bytes: int
    exchange_bytes: int
    link_bytes: int
    streamed_bytes: int
    host_bytes: int


@dataclass(frozen=True)
class Stats:
    """What a call cost on its target."""

    target: str
    chips: int
    cycles: int
    supersteps: int
    tiles_used: int
    peak_tile_bytes: int
    chip_seconds: float
    transfer_seconds: float
    compile_seconds: float
    run_seconds: list[float]
    activity: Activity
    # Only a target with an `[energy]` or an `[area]` table gives these.
    joules: float | None
    square_millimetres: float | None
    # In an estimate, the ops whose work depends on values that it did not have. Without any, it is exact.
    assumed: list[str]


class HostWork(NamedTuple):
    """A place where Python reads the values of tensors, to work on them on the host."""

    label: str
    source: str
    values: int


@dataclass(frozen=True)
class Outcome:
    """What one plan of a model needs."""

    cycles: int | None
    peak_tile_bytes: int
    fits: bool


@dataclass(frozen=True)
class Remedy:
    """A change that was tried, and what the model needs with and without it."""

    name: str
    line: str
    caveat: str
    before: Outcome
    after: Outcome
