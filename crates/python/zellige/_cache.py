"""A model's compiled programs, and the choice of the one that serves a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from . import _native
from ._native import BadValue, Error, Miss, OutOfMemory
from ._program import Job, Outputs, Purpose, Recording, record
from ._progress import progress
from ._structure import Structure

# The most programs that a model keeps. The one used longest ago goes first.
_MOST_PROGRAMS = 16

Result = TypeVar("Result")


class Entry(NamedTuple):
    # The arguments' structure comes first, and then whatever else of the surroundings decides a program.
    key: list[Any]
    program: _native.Program
    executable: _native.Executable
    outputs: Outputs


class Programs:
    def __init__(self, job: Job, purpose: Purpose = Purpose.CALL) -> None:
        self.job = job
        self.compilations = 0
        # What made the latest call.
        self.latest: _native.Executable | None = None
        self._purpose = purpose
        self._entries: list[Entry] = []
        self._executables: list[_native.Executable] = []

    def serve(
        self, key: list[Any], tensors: list[Tensor], act: Callable[[_native.Program, list[Tensor]], Result | None]
    ) -> tuple[Entry, Result]:
        """Acts with the first program whose guards hold, capturing one if there is none."""
        entries = self._entries
        for position, entry in enumerate(entries):
            if entry.key != key:
                continue
            try:
                result = act(entry.program, tensors)
            except BadValue as failure:
                # A check that relied on a guard may fail before it. If the call is at fault, a capture says where.
                _native.log(f"a program does not serve this call, because of {failure}")
                continue
            if result is not None:
                if position:
                    entries.insert(0, entries.pop(position))
                return entry, result
        with progress("compiling"):
            return self._serve_anew(key, tensors, act)

    def _serve_anew(
        self, key: list[Any], tensors: list[Tensor], act: Callable[[_native.Program, list[Tensor]], Result | None]
    ) -> tuple[Entry, Result]:
        corrections: dict[int, Tensor] = {}
        while True:
            recording = record(self.job, key[0], tensors, self._purpose, corrections)
            executable = self._compiled(recording)
            entry = Entry(key, recording.bind(executable), executable, recording.outputs)
            try:
                result = act(entry.program, tensors)
            except Miss as miss:
                corrections |= self._misread(key[0], tensors, corrections, miss)
                continue
            if result is None:
                raise Error("a tensor that the call changes shares its memory with another that it uses")
            if recording.is_reusable:
                self._entries = [entry, *self._entries[: _MOST_PROGRAMS - 1]]
            return entry, result

    def _compiled(self, recording: Recording) -> _native.Executable:
        executable = next((known for known in self._executables if known.serves(recording.graph)), None)
        if executable is None:
            if self.compilations:
                _native.log("compiling again, because the call differs from all before it")
            try:
                executable = _native.Executable(recording.graph, self.job.settings)
            except OutOfMemory as refusal:
                # Remedies are planned on this capture, which is slow to make again for a large model.
                vars(refusal)["recording"] = recording
                raise
            self.compilations += 1
        others = [known for known in self._executables if known is not executable]
        self._executables = [executable, *others[: _MOST_PROGRAMS - 1]]
        return executable

    def _misread(
        self, arguments: Structure, tensors: list[Tensor], corrections: dict[int, Tensor], miss: Miss
    ) -> dict[int, Tensor]:
        """The first value that Python read which the device rounds otherwise than eager torch, as the device has it."""
        job = self.job
        if job.choices.parts > 1:
            raise Error(f"all iterations of a call run one program, but they differ in what {miss} gives") from None
        probe = record(job, arguments, tensors, Purpose.READS, corrections)
        program = probe.bind(_native.Executable(probe.graph.unguarded(), job.settings))
        for number, (given, computed) in enumerate(zip(probe.reads, program.run(tensors, commits=False) or [])):
            if number not in corrections and not bool(((given == computed) | given.isnan() & computed.isnan()).all()):
                return {number: computed}
        raise Error(f"{miss}: a value that decides the program is so near a tie that rounding changes it") from None

    def clear(self) -> None:
        self.latest = None
        self._entries = []
        self._executables = []

    def __bool__(self) -> bool:
        return bool(self._executables)
