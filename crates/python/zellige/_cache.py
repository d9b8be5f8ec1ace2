"""A model's compiled programs, and the choice of the one that serves a call."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _native
from ._arguments import Given
from ._capture.externals import overlapping, union_of
from ._capture.recording import Approach
from ._job import Job
from ._native import BadValue, Error, Miss, OutOfMemory
from ._outputs import Outputs
from ._overlap import Transfer
from ._program import Recording
from ._progress import progress
from ._room import History
from ._session import record
from ._training import NewState

# The most programs that a model keeps. The one used longest ago goes first.
_MOST_PROGRAMS = 16
# Each round settles one more of the values that the device rounds otherwise than the host.
_MOST_CORRECTIONS = 64

_INPUT_BYTES = operator.attrgetter("input_bytes")

Result = TypeVar("Result")


@dataclass(eq=False)
class Entry:
    surroundings: list[Any]
    program: _native.Program
    executable: _native.Executable
    outputs: Outputs
    # What each of the program's tensors is called.
    names: list[str]
    # It is dropped once a call has been made.
    new_state: NewState | None
    input_bytes: int
    overlapped: list[Transfer]


# Does something with a program, or gives `None` if a guard on the host fails.
Act = Callable[[Entry, Given], Result | None]


def _with_new_state(entry: Entry, given: Given, act: Act[Result], commits: bool) -> Result | None:
    state = entry.new_state
    if state is None:
        return act(entry, given)
    if not state.is_due():
        return None
    state.install()
    result = None
    try:
        result = act(entry, given)
    finally:
        if commits and result is not None:
            entry.new_state = None
        else:
            state.withdraw()
    return result


class Programs:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.compilations = 0
        self.recordings = 0
        # What made the latest call.
        self.latest: Entry | None = None
        self.history = History()
        self.compile_seconds = 0.0
        self._entries: list[Entry] = []
        self._executables: list[tuple[_native.Settings, _native.Executable]] = []
        self._doubt: str | None = None

    def serve(self, given: Given, act: Act[Result], commits: bool = False) -> tuple[Entry, Result]:
        """Acts with the first program whose guards hold, recording one if there is none."""
        surroundings = self.job.surroundings()
        entries = self._entries
        failure = None
        # Several programs may have room for a call, and the smallest is the fastest.
        for entry in sorted(entries, key=_INPUT_BYTES) if self.job.choices.bound_sizes else entries:
            if entry.surroundings != surroundings:
                continue
            try:
                result = _with_new_state(entry, given, act, commits) if entry.new_state else act(entry, given)
            except BadValue as error:
                # A check that relied on a guard may fail before it. If the call is at fault, a recording says where.
                failure = failure or error
                continue
            if result is not None:
                if entry is not entries[0]:
                    entries.remove(entry)
                    entries.insert(0, entry)
                return entry, result
        if self.recordings:
            _native.log(f"recording again, because {self._why_none_serves(given, surroundings, failure)}")
        with progress("running the first call"):
            approach = Approach(trusts_values=failure is None or isinstance(failure, Miss), history=self.history)
            return self._serve_anew(given, surroundings, approach, act, commits)

    def _why_none_serves(self, given: Given, surroundings: list[Any], failure: BadValue | None) -> str:
        if failure is not None:
            return f"a value that {failure} depends on has changed" if isinstance(failure, Miss) else str(failure)
        if self._doubt or not self._entries:
            return self._doubt or "there is no program"
        latest = self._entries[0]
        if latest.surroundings != surroundings:
            return "the grad mode, autocast, the default type or the optimiser's settings have changed"
        return latest.program.objection(given) or "the optimiser's state has changed"

    def record(self, given: Given, approach: Approach | None = None, job: Job | None = None) -> Recording:
        self.job.surroundings()
        self.recordings += 1
        with progress("recording the model's ops"):
            return record(job or self.job, given, approach or Approach(history=self.history.copy()))

    def plan(self, given: Given) -> Recording:
        """A recording that will not be run."""
        return self.record(given, Approach(history=self.history.copy(), will_run=False))

    def _serve_anew(
        self, given: Given, surroundings: list[Any], approach: Approach, act: Act[Result], commits: bool
    ) -> tuple[Entry, Result]:
        for _ in range(_MOST_CORRECTIONS):
            started = time.perf_counter()
            recording = self.record(given, approach)
            try:
                entry = self._entry(recording, surroundings)
                self.compile_seconds += time.perf_counter() - started
                result = _with_new_state(entry, given, act, commits)
            except Miss as miss:
                approach.corrections = self._corrections(miss, entry, recording, given)
                continue
            except OutOfMemory:
                if not recording.assumptions.room:
                    raise
                _native.log("compiling for this call's own sizes, since the model does not fit with room for more")
                approach.history.clear()
                approach.keeps_room = False
                continue
            except BadValue:
                if not approach.trusts_values:
                    raise
                approach.trusts_values = False
                continue
            if result is None:
                self._join_shared_memory(entry, recording, given, approach)
                continue
            self._doubt = recording.doubt
            if recording.doubt is None:
                self._entries = [entry, *self._entries[: _MOST_PROGRAMS - 1]]
            return entry, result
        raise Error(f"the model reads more than {_MOST_CORRECTIONS} values that depend on how the device rounds")

    def _entry(self, recording: Recording, surroundings: list[Any]) -> Entry:
        executable = self._compiled(recording)
        state = recording.new_state
        state.install()
        try:
            program = recording.bind(executable)
        finally:
            state.withdraw()
        return Entry(
            surroundings,
            program,
            executable,
            recording.outputs,
            recording.assumptions.names,
            state if state.states else None,
            recording.graph.input_bytes,
            recording.overlapped,
        )

    def _corrections(self, miss: Miss, entry: Entry, recording: Recording, given: Given) -> _native.Corrections:
        """A guard has failed on the very call that it was recorded from, so the device rounds otherwise than the host."""
        if self.job.choices.all_parts > 1:
            raise Error(f"all iterations of a call run one program, but they differ in what {miss} gives") from None
        found = _with_new_state(
            entry, given, lambda entry, given: entry.program.misread(given, recording.settings), False
        )
        if found is None:
            raise Error(f"{miss}: a value that decides the program is so near a tie that rounding changes it") from None
        return found

    def _join_shared_memory(self, entry: Entry, recording: Recording, given: Given, approach: Approach) -> None:
        used = [recording.assumptions.tensors[at] for at in [*recording.roles.inputs, *recording.roles.parameters]]
        groups = overlapping(used)
        inputs = set(map(id, recording.inputs))
        cuts_shared_memory = self.job.choices.parts > 1 and any(
            id(each) in inputs for group in groups for each in group
        )
        if approach.unions or not groups or cuts_shared_memory:
            objection = _with_new_state(entry, given, lambda entry, given: entry.program.objection(given), False)
            raise Error(objection or "the model's state was changed while it was compiled")
        approach.unions = [union_of(group) for group in groups]

    def _compiled(self, recording: Recording) -> _native.Executable:
        known = (
            pair for pair in self._executables if pair[0] is recording.settings and pair[1].serves(recording.graph)
        )
        found = next(known, None)
        if found is None:
            if self.compilations:
                has_cure = self.history.keeps_changing and not self.job.choices.bound_sizes
                cure = "; its sizes keep changing, and Options.boundSizes() would keep room for them" * has_cure
                _native.log(f"compiling again, because the call differs from all before it{cure}")
            inputs = recording.first_inputs(self.job.choices.parts)
            try:
                with progress("compiling"):
                    found = recording.settings, _native.Executable(recording.graph, recording.settings, inputs)
            except OutOfMemory as refusal:
                # Remedies are planned on this recording, which is slow to make again for a large model.
                vars(refusal)["recording"] = recording
                raise
            self.compilations += 1
        self._executables = [found, *[pair for pair in self._executables if pair is not found][: _MOST_PROGRAMS - 1]]
        return found[1]

    def clear(self) -> None:
        self.latest = None
        self.history.clear()
        self._entries = []
        self._executables = []

    def __bool__(self) -> bool:
        return bool(self._executables)
