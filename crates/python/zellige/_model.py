"""Models that run on the tiles."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import functools
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim import Optimizer

from . import _anchors, _check, _habits, _native
from ._advice import Subject
from ._arguments import Given
from ._cache import Act, Entry, Programs
from ._capture.draws import first_seed
from ._capture.run import running
from ._job import Job
from ._modes import Modes
from ._native import Error, OutOfMemory, Profile
from ._options import Options
from ._overlap import Transfer, with_overlap
from ._progress import progress
from ._reports import Stats
from ._training import Training

_DEFAULT_LEARNING_RATE = 0.01


def _run(entry: Entry, given: Given) -> list[Any] | None:
    return entry.program.run(given)


class Model:
    """A module or function that is recorded and compiled on its first call. It forwards the module's attributes."""

    __slots__ = ("__weakref__", "_is_attached", "_lock", "_modes", "_options", "_programs")

    def __init__(self, model: Callable[..., Any], options: Options | None, optimizer: Optimizer | None) -> None:
        self._options = (options or Options()).frozen()
        choices = self._options.choices.in_job()
        if choices.output_mode == "Default":
            choices = dataclasses.replace(choices, output_mode="Final" if optimizer else "All")
        if choices.gradient_accumulation > 1 and not optimizer:
            raise Error("only a training model accumulates gradients")
        model = model.model if isinstance(model, Model) else model
        training = Training(optimizer) if optimizer else None
        self._programs = Programs(Job(model, choices, first_seed(choices.random_seed), training))
        _anchors.check(self._programs.job)
        self._lock = threading.RLock()
        self._is_attached = True
        self._modes = Modes(model, trains=training is not None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running():
            # Inside another model, this one's ops are part of that one's program.
            return self.model(*args, **kwargs)
        return self._call((args, kwargs), _run)

    forward = __call__

    def _call(self, given: Given, act: Act[list[Any]]) -> Any:
        with self._lock:
            try:
                entry, returned = self._serve(given, act, True)
            except OutOfMemory as refusal:
                raise self._with_remedies(refusal, given) from None
            self._programs.latest = entry
            outputs = entry.outputs
            return returned[0] if outputs.is_one_tensor else outputs.deliver(returned)

    def _serve(self, given: Given, act: Act[Any], commits: bool = False) -> tuple[Entry, Any]:
        with self._modes:
            served = self._programs.serve(given, act, commits)
            self._modes.keep()
        if not self._is_attached:
            self._is_attached = True
        return served

    def _subject(self, given: Given, refusal: OutOfMemory | None = None) -> Subject:
        recording = vars(refusal).pop("recording", None) if refusal else None
        return Subject(self._programs.job, given, recording or self._programs.record(given), self._programs.history)

    def _with_remedies(self, refusal: OutOfMemory, given: Given) -> OutOfMemory:
        with self._modes, progress("trying remedies, since the model does not fit"):
            refusal.args = (f"{refusal}\n{_native.remedies(refusal.needed_bytes, self._subject(given, refusal))}",)
        return refusal

    @property
    def options(self) -> Options:
        """The options that the model was made with. They cannot be changed, but their `clone` can."""
        return self._options

    @property
    def model(self) -> Any:
        """The module or function."""
        return self._programs.job.model

    @property
    def compilations(self) -> int:
        """How many programs have been compiled."""
        return self._programs.compilations

    @property
    def wrong_guesses(self) -> int:
        """How often the latest call's program has been planned again for a less orderly index."""
        return self._programs.latest.executable.wrong_guesses if self._programs.latest else 0

    @property
    def recordings(self) -> int:
        """How many times the model has run in Python. At the log level `"INFO"` each says which guard missed."""
        return self._programs.recordings

    @property
    def rng_state(self) -> list[int]:
        """The state of the device's random numbers. Set it to resume a run with the same ones."""
        return [int(self._programs.job.seed)]

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        if len(state) != 1:
            raise Error(f"rng_state has {len(state)} numbers, but zellige's has 1")
        self._programs.job.seed.fill_(state[0])

    @property
    def stats(self) -> Stats:
        """What the latest call cost."""
        latest = self._programs.latest
        if latest is None or (stats := latest.executable.stats) is None:
            raise Error("the model has not been called yet")
        return self._as_chosen(stats, latest.overlapped)

    def _as_chosen(self, stats: Stats, overlapped: list[Transfer]) -> Stats:
        choices = self._programs.job.choices
        if choices.synthetic_data:
            return dataclasses.replace(stats, transfer_seconds=0.0)
        return with_overlap(stats, overlapped, choices) if overlapped else stats

    def _latency(self, to_chip: bool = False, on_chip: bool = False, to_host: bool = False) -> tuple[float, ...]:
        """The least, the greatest and the mean time of a device iteration, which the model makes all alike."""
        stats, choices = self.stats, self._programs.job.choices
        latest: Any = self._programs.latest
        input_bytes = latest.input_bytes * choices.device_iterations * choices.gradient_accumulation
        inwards = stats.transfer_seconds * min(input_bytes / max(stats.activity.host_bytes, 1), 1)
        seconds = to_chip * inwards + on_chip * stats.chip_seconds + to_host * (stats.transfer_seconds - inwards)
        return (seconds / choices.device_iterations,) * 3

    def getLatency(self) -> tuple[float, ...]:
        """The modelled seconds of one device iteration of the latest call, with its transfers."""
        return self._latency(to_chip=True, on_chip=True, to_host=True)

    def getHostIpuLatency(self) -> tuple[float, ...]:
        return self._latency(to_chip=True)

    def getComputeLatency(self) -> tuple[float, ...]:
        return self._latency(on_chip=True)

    def getIpuHostLatency(self) -> tuple[float, ...]:
        return self._latency(to_host=True)

    def getPerfCounters(self) -> NoReturn:
        raise Error("a modelled call has no timestamps; getLatency and stats give its times")

    def compilationTime(self) -> datetime.timedelta:
        """The host's time for recording and compiling so far."""
        if not self.isCompiled():
            raise Error("the model has not been compiled yet")
        return datetime.timedelta(seconds=self._programs.compile_seconds)

    def getTensorNames(self) -> list[str]:
        """What `Options.anchorTensor` can name."""
        return _anchors.names(self._programs.job)

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        anchored = self._programs.job.anchored
        if short_name not in anchored:
            raise Error(f"no call has anchored a tensor as {short_name!r}")
        return anchored[short_name]

    def cycleCount(self) -> int:
        return self.stats.cycles

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments, without running."""
        with self._lock:
            try:
                self._serve((args, kwargs), lambda entry, given: not entry.program.objection(given) or None)
            except OutOfMemory as refusal:
                raise self._with_remedies(refusal, (args, kwargs)) from None

    def check(self, *args: Any, **kwargs: Any) -> Any:
        """Makes a call, once all that it gives and changes has been found to match eager torch."""

        def checked(entry: Entry, given: Given) -> list[Any] | None:
            with progress("checking against eager torch"):
                return _run(entry, given) if _check.verify(self._programs.job, entry, given) else None

        return self._call((args, kwargs), checked)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Where the cycles and the memory of a call would go, with advice. It changes nothing.

        A model that does not fit gets a profile of its memory.
        """
        with self._lock, self._modes, progress("profiling"):
            try:
                profile = self._serve((args, kwargs), lambda entry, given: entry.program.profile(given))[1]
                subject = self._subject((args, kwargs))
            except OutOfMemory as refusal:
                subject = self._subject((args, kwargs), refusal)
                profile = subject.trial.graph.inspect(subject.trial.settings)
            with progress("trying remedies"):
                return _native.advised(profile.with_host_work(subject.host_work), subject)

    def inspect(self, *args: Any, **kwargs: Any) -> Profile:
        """Where the memory of a call would go, whether or not it fits. Nothing runs on the tiles."""
        with self._lock, self._modes, progress("inspecting"):
            recording = self._programs.plan((args, kwargs))
            inputs = recording.first_inputs(self._programs.job.choices.parts)
            return recording.graph.inspect(recording.settings, inputs).with_host_work(recording.host_work)

    def estimate(self, *args: Any, **kwargs: Any) -> Stats:
        """The `stats` that a call would have. Nothing runs on the tiles, and a model that does not fit is refused."""
        with self._lock, self._modes, progress("estimating"):
            recording = self._programs.plan((args, kwargs))
            inputs = recording.first_inputs(self._programs.job.choices.parts)
            try:
                stats = self._as_chosen(recording.graph.estimate(recording.settings, inputs), recording.overlapped)
                return dataclasses.replace(stats, assumed=sorted({*stats.assumed, *recording.left_out}))
            except OutOfMemory as refusal:
                vars(refusal)["recording"] = recording
                raise self._with_remedies(refusal, (args, kwargs)) from None

    def setOptimizer(self, optimizer: Optimizer) -> None:
        """Trains with this optimiser from now on. A change to the current one's settings needs no such call."""
        job = self._programs.job
        if job.training is None:
            raise Error("an inference model has no optimiser")
        if optimizer is not job.training.optimizer:
            with self._lock:
                earlier, job.training = job.training, Training(optimizer)
                if _habits.follows_poptorch:
                    job.training.continue_from(earlier)

    def destroy(self) -> None:
        """Frees the programs and their memory. A later call compiles again."""
        with self._lock:
            self._programs.clear()
            self._modes.forget()
        _native.release_memory()

    def isCompiled(self) -> bool:
        return bool(self._programs)

    def isAttachedToDevice(self) -> bool:
        return self._is_attached and self.isCompiled()

    def detachFromDevice(self) -> None:
        """Only changes what `isAttachedToDevice` says until the next call, since each model has its own chips."""
        self._is_attached = False

    def attachToDevice(self) -> None:
        self._is_attached = True

    def copyWeightsToHost(self) -> None:
        """Does nothing: the module's own tensors are the weights."""

    copyWeightsToDevice = copyNamedBuffersToDevice = copyWeightsToHostIfNeeded = copyWeightsToHost

    def save(self, filename: str | os.PathLike[str], export_model: bool = True, save_rng_state: bool = True) -> None:
        """Pickles the model with its options and its optimiser, for `load`. The program is compiled again there."""
        path = Path(filename) / "model.poptorch" if Path(filename).is_dir() else Path(filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        saved = _Saved(self if export_model else None, self.rng_state if save_rng_state else None)
        path.write_bytes(pickle.dumps(saved))

    def compileAndExport(self, filename: str, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Only checks the file that `save` wrote, since it holds no program."""
        _Saved.read(filename)

    def __getattr__(self, name: str) -> Any:
        if name in Model.__slots__:
            raise AttributeError(name)
        module = self.model
        attribute = getattr(module, name)
        if not isinstance(attribute, MethodType) or attribute.__self__ is not module:
            return attribute

        @functools.wraps(attribute)
        def chained(*args: Any, **kwargs: Any) -> Any:
            """`eval`, `to` and the like return their module, and a call of that would run on the host."""
            result = attribute(*args, **kwargs)
            if name in ("train", "eval"):
                self._modes.note_choice()
            return self if result is module else result

        return chained

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Model.__slots__ or name == "rng_state":
            super().__setattr__(name, value)
        elif name in ("options", "stats", "compilations", "recordings", "wrong_guesses"):
            raise Error(f"a model's {name} cannot be set")
        else:
            setattr(self.model, name, value)

    def __reduce__(self) -> Any:
        """A copy goes on from the same state, and compiles for itself."""
        job = self._programs.job
        optimizer = job.training and job.training.optimizer
        return _restored, (job.model, self._options, optimizer, int(job.seed), float(job.automatic_scale))

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        restore, parts = self.__reduce__()
        return restore(*copy.deepcopy(parts, memo))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"zellige.{'training' if self._programs.job.training else 'inference'}Model({self.model!r})"


class _Saved(NamedTuple):
    model: Model | None
    rng_state: list[int] | None

    @classmethod
    def read(cls, filename: str | os.PathLike[str]) -> _Saved:
        try:
            saved = pickle.loads(Path(filename).read_bytes())
        except (pickle.UnpicklingError, EOFError, ValueError):
            saved = None
        if not isinstance(saved, cls):
            raise Error(f"{filename} was not written by a model's save; zellige cannot run Poplar's executables")
        return saved


def load(filename: str | os.PathLike[str], edit_opts_fn: Callable[[Options], Any] | None = None) -> Model:
    """The model that `save` wrote. The file is a pickle, so it can run any code."""
    saved = _Saved.read(filename)
    if saved.model is None:
        raise Error(f"{filename} was saved with export_model=False")
    options = saved.model.options.clone()
    if edit_opts_fn:
        edit_opts_fn(options)
    _, (module, _, optimizer, _, loss_scale) = saved.model.__reduce__()
    (seed,) = saved.rng_state or [int(first_seed(options.choices.random_seed))]
    return _restored(module, options, optimizer, seed, loss_scale)


def _restored(module: Any, options: Options, optimizer: Optimizer | None, seed: int, loss_scale: float) -> Model:
    model = Model(module, options, optimizer)
    model.rng_state = [seed]
    model._programs.job.automatic_scale.fill_(loss_scale)
    return model


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> Model:
    """Wraps a module or function, so that its calls run on the tiles."""
    return Model(model, options, None)


def trainingModel(model: Any, options: Options | None = None, optimizer: Optimizer | None = None) -> Model:
    """Wraps a module, so that each call is a forward pass, a backward pass and an update.

    The loss is the 0-dimensional result that depends on a weight, or what went to `identity_loss`.
    """
    if optimizer is None:
        weights = list(model.parameters()) if hasattr(model, "parameters") else []
        if not weights:
            raise Error("the model has no parameters to train")
        optimizer = torch.optim.SGD(weights, _DEFAULT_LEARNING_RATE)
    return Model(model, options, optimizer)
