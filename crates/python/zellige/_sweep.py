"""Design studies: one recording of a model, estimated on many targets."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, overload

from . import _native
from ._arguments import Given
from ._cache import Programs
from ._model import Model, inferenceModel
from ._native import Error
from ._options import Choices
from ._progress import progress
from ._reports import Activity
from ._target import Target

_GAIN = "gain_"


@dataclass(frozen=True)
class Point:
    """What a call needs on one target. If it does not fit, the figures of the call itself are `None`."""

    target: Target
    fits: bool
    # Whether no other point is as quick without costing more.
    pareto: bool
    # What the fullest tile lacks, and what streaming memory lacks.
    missing_bytes: int
    missing_streaming_bytes: int
    # From here to `assumed`, these are the fields of `Stats`.
    chips: int
    cycles: int | None
    supersteps: int | None
    tiles_used: int | None
    peak_tile_bytes: int | None
    chip_seconds: float | None
    transfer_seconds: float | None
    compile_seconds: float = field(compare=False)
    run_seconds: list[float]
    activity: Activity | None
    joules: float | None
    square_millimetres: float | None
    assumed: list[str]
    # Under `limits=True`, the speed-up from doubling each part of the chip, and the part that gains most.
    gains: dict[str, float]
    limit: str | None


def _point(target: Target, record: dict[str, Any], compile_seconds: float, assumed: list[str]) -> Point:
    counts = {each.name: record[each.name] for each in dataclasses.fields(Activity)}
    gains = {key.removeprefix(_GAIN): gain for key, gain in record.items() if key.startswith(_GAIN) and gain}
    fields = {each.name: record.get(each.name) for each in dataclasses.fields(Point)}
    fields.update(target=target, compile_seconds=compile_seconds, run_seconds=[], assumed=assumed, gains=gains)
    fields.update(activity=Activity(**counts) if record["fits"] else None)
    return Point(**fields)  # type: ignore[arg-type]


class Sweep(Sequence[Point]):
    """A point for each target, in their order. `print` gives a table, and a notebook shows charts too."""

    def __init__(self, title: str, targets: list[Target], estimates: list[bytes]) -> None:
        self._parts = title, targets, estimates
        self._reports = _native.Sweep(title, estimates)
        described = zip(targets, self.records(), self._reports.details())
        self._points = [_point(target, record, *details) for target, record, details in described]

    @overload
    def __getitem__(self, position: int) -> Point: ...

    @overload
    def __getitem__(self, position: slice) -> list[Point]: ...

    def __getitem__(self, position: int | slice) -> Point | list[Point]:
        return self._points[position]

    def __len__(self) -> int:
        return len(self._points)

    @property
    def front(self) -> list[Point]:
        """The points on the Pareto front."""
        return [point for point in self if point.pareto]

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each point, with the keys that were varied. `pandas.DataFrame` takes the list."""
        records: list[dict[str, Any]] = json.loads(self._reports.json())
        return records

    def csv(self) -> str:
        """The records as CSV."""
        return self._reports.csv()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the records (`.csv`) or a page with charts (`.html`)."""
        self._reports.save(path)

    def _repr_html_(self) -> str:
        return self._reports.notebook_html()

    def __repr__(self) -> str:
        return str(self._reports)

    def __reduce__(self) -> Any:
        return Sweep, self._parts


def _estimate(study: _native.Study, choices: Choices, limits: bool, position: int) -> bytes:
    """All that a worker does. It needs neither the model's code nor its weights."""
    try:
        return study.point(choices.settings(), limits)
    except Error as error:
        raise Error(f"on target {position}, {choices.target!r}: {error}") from None


def _studies(programs: Programs, given: Given, chips: list[Target]) -> Iterator[tuple[_native.Study, Choices]]:
    """One recording serves all targets, unless it has blocks that are sized by a chip's memory."""
    known: dict[int | None, tuple[_native.Study, Choices]] = {}
    for chip in chips:
        memory = chip.tiles * chip.tile_bytes
        found = known.get(None) or known.get(memory)
        if found is None:
            job = dataclasses.replace(
                programs.job, choices=dataclasses.replace(programs.job.choices, target=chip, tiles=None)
            )
            recording = programs.record(given, job=job)
            found = (
                _native.Study.of(recording.graph, recording.first_inputs(job.choices.parts)),
                recording.settings.choices,
            )
            known[memory if recording.suits_its_chip else None] = found
        study, choices = found
        yield study, dataclasses.replace(choices, target=chip)


def sweep(
    model: Callable[..., Any],
    args: Any,
    targets: Iterable[Target | str | os.PathLike[str]],
    executor: Executor | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    limits: bool = False,
) -> Sweep:
    """Estimates `model(*args, **kwargs)` on each target, in place of the model's own. Nothing runs on the tiles.

    The model is recorded once, and `executor` plans the points. Without one, this process's cores do.
    `limits` also finds the gain from doubling each part of each chip, which takes four more plans for a point.
    """
    if isinstance(targets, (str, os.PathLike, Target)):
        raise Error(f"targets is {targets!r}, but must be a list of targets")
    chips = [Target(target) for target in targets]
    wrapped = model if isinstance(model, Model) else inferenceModel(model)
    given = tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {})
    with wrapped._lock:
        tasks = list(_studies(wrapped._programs, given, chips))

    futures: list[Future[bytes]] = []
    done = 0
    with ExitStack() as stack:
        stack.enter_context(progress(lambda: f"planned {done} of {len(chips)} targets"))
        if executor is None:
            # Planning releases the GIL.
            executor = ThreadPoolExecutor(_cores())
            stack.callback(executor.shutdown, wait=False)
        stack.callback(lambda: [future.cancel() for future in futures])
        for position, (study, choices) in enumerate(tasks):
            futures.append(executor.submit(_estimate, study, choices, limits, position))
        for future in as_completed(futures):
            future.result()
            done += 1
    title = getattr(wrapped.model, "__name__", type(wrapped.model).__name__)
    return Sweep(title, chips, [future.result() for future in futures])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
