"""Models that run on the tiles."""

from __future__ import annotations

import dataclasses
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from . import _check, _native
from ._advice import Arguments, Subject
from ._cache import Programs
from ._capture.recording import running
from ._native import Error, OutOfMemory, Profile, Stats
from ._options import Options
from ._program import Job, Purpose, Recording, record
from ._structure import Constant, flatten
from ._training import Training

_DEFAULT_LEARNING_RATE = 0.01
_run = _native.Program.run


class Model:
    """A module or function that is captured and compiled on its first call. It forwards the module's attributes."""

    __slots__ = ("__weakref__", "_checks", "_lock", "_programs", "options")

    def __init__(self, model: Callable[..., Any], options: Options | None, training: Training | None) -> None:
        self.options = (options or Options()).clone()
        choices = self.options.choices.in_job()
        if choices.output_mode == "Default":
            choices = dataclasses.replace(choices, output_mode="Final" if training else "All")
        if choices.gradient_accumulation > 1 and not training:
            raise Error("only a training model accumulates gradients")
        if training and getattr(training.optimizer, "loss_scaling", 1) != 1:
            choices = dataclasses.replace(choices, loss_scale=training.optimizer.loss_scaling)  # type: ignore[attr-defined]
        seed = _first_seed(choices.random_seed)
        self._programs = Programs(Job(model.model if isinstance(model, Model) else model, choices, seed, training))
        self._checks: Programs | None = None
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running():
            # Inside another model, this one's ops are part of that one's program.
            return self.model(*args, **kwargs)
        with self._lock:
            programs = self._programs
            try:
                entry, returned = programs.serve(*self._prepare(args, kwargs), _run)
            except OutOfMemory as refusal:
                raise self._with_remedies(refusal, (args, kwargs)) from None
            programs.latest = entry.executable
            outputs = entry.outputs
            return returned[0] if outputs.is_one_tensor else outputs.deliver(returned)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Tensor]]:
        return _prepare(self._programs.job, args, kwargs)

    def _subject(self, given: Arguments, refusal: OutOfMemory | None = None) -> Subject:
        job = self._programs.job
        recording = vars(refusal).pop("recording", None) if refusal else None
        return Subject(job, given, recording or _record(job, given), _record)

    def _with_remedies(self, refusal: OutOfMemory, given: Arguments) -> OutOfMemory:
        refusal.args = (f"{refusal}\n{_native.remedies(refusal.needed_bytes, self._subject(given, refusal))}",)
        return refusal

    @property
    def model(self) -> Any:
        """The module or function."""
        return self._programs.job.model

    @property
    def compilations(self) -> int:
        """How many programs have been compiled."""
        return self._programs.compilations

    @property
    def stats(self) -> Stats:
        """What the latest call cost."""
        stats = self._programs.latest and self._programs.latest.stats
        if stats is None:
            raise Error("the model has not been called yet")
        return stats

    def cycleCount(self) -> int:
        return self.stats.cycles

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments, without running."""
        with self._lock:
            try:
                self._programs.serve(*self._prepare(args, kwargs), lambda program, given: program.admits(given) or None)
            except OutOfMemory as refusal:
                raise self._with_remedies(refusal, (args, kwargs)) from None

    def check(self, *args: Any, **kwargs: Any) -> Any:
        """Makes a call, once its results and gradients have been found to match eager torch's.

        With device iterations or accumulation, the first part of the batch is compared.
        """
        with self._lock:
            key, tensors = self._prepare(args, kwargs)
            job = self._programs.job
            if job.training or job.choices.parts > 1:
                self._checks = self._checks or Programs(_check.for_one_part(job), Purpose.GRADIENTS)
            programs = self._programs if self._checks is None else self._checks
            parts = job.choices.parts
            first = [tensor[: len(tensor) // parts] if tensor.dim() and parts > 1 else tensor for tensor in tensors]
            entry, returned = programs.serve(key, first, lambda program, given: program.run(given, commits=False))
            _check.compare(list(entry.outputs.tensors(returned)), *_check.expected(programs.job, key[0], first), first)
            return self(*args, **kwargs)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Where the cycles and the memory of a call would go, with advice. It changes nothing.

        A model that does not fit gets a profile of its memory.
        """
        with self._lock:
            try:
                profile = self._programs.serve(*self._prepare(args, kwargs), _native.Program.profile)[1]
                subject = self._subject((args, kwargs))
            except OutOfMemory as refusal:
                subject = self._subject((args, kwargs), refusal)
                profile = subject.trial.graph.inspect(subject.trial.settings)
            return _native.advised(profile, subject)

    def inspect(self, *args: Any, **kwargs: Any) -> Profile:
        """Where the memory of a call would go, whether or not it fits. Nothing runs on the tiles."""
        with self._lock:
            job = self._programs.job
            return _record(job, (args, kwargs)).graph.inspect(job.settings)

    def setOptimizer(self, optimizer: Optimizer) -> None:
        """Trains with this optimiser from now on. A change to the current one's settings needs no such call."""
        job = self._programs.job
        if job.training is None:
            raise Error("an inference model has no optimiser")
        if optimizer is not job.training.optimizer:
            with self._lock:
                job.training = Training(optimizer)
                self._checks = None

    def destroy(self) -> None:
        """Frees the programs. A later call compiles again."""
        with self._lock:
            self._programs.clear()
            self._checks = None

    def isCompiled(self) -> bool:
        return bool(self._programs)

    isAttachedToDevice = isCompiled

    def copyWeightsToHost(self) -> None:
        """Does nothing: the module's own tensors are the weights."""

    copyWeightsToDevice = attachToDevice = detachFromDevice = copyWeightsToHost

    def __getattr__(self, name: str) -> Any:
        if name in Model.__slots__:
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Model.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)

    def __repr__(self) -> str:
        return f"zellige.{'training' if self._programs.job.training else 'inference'}Model({self.model!r})"


def _prepare(job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Tensor]]:
    """What decides a call's program, and the call's tensors."""
    if job.choices.constant_inputs:
        args, kwargs = _with_constants(job, args, kwargs)
    tensors: list[Tensor] = []
    key = [
        flatten((args, kwargs or None), tensors),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        job.training.refresh() if job.training else torch.is_grad_enabled(),
    ]
    return key, tensors


def _with_constants(job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    signature = inspect.signature(getattr(job.model, "forward", job.model))
    bound = signature.bind(*args, **kwargs)
    for name in job.choices.constant_inputs:
        if name not in signature.parameters:
            raise Error(f"constantInput names {name!r}, which is not among {list(signature.parameters)}")
        if name in bound.arguments:
            bound.arguments[name] = tree_map_only(Tensor, Constant, bound.arguments[name])
    return bound.args, bound.kwargs


def _record(job: Job, given: Arguments) -> Recording:
    key, tensors = _prepare(job, *given)
    return record(job, key[0], tensors, Purpose.CALL, {})


def _first_seed(seed: int | None) -> Tensor:
    """The state that the device's random numbers start from. A call adds 1, so seeds are spread far apart."""
    if seed is None:
        # torch's generator decides the seed, and is not advanced.
        generator = torch.Generator().set_state(torch.get_rng_state())
    else:
        generator = torch.Generator().manual_seed(seed)
    return torch.randint(2**62, (), generator=generator)


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> Model:
    """Wraps a module or function, so that its calls run on the tiles."""
    return Model(model, options, None)


def trainingModel(model: Any, options: Options | None = None, optimizer: Optimizer | None = None) -> Model:
    """Wraps a module, so that each call is a forward pass, a backward pass and an update.

    The loss is what went to `identity_loss`, or else the last scalar result that depends on a weight.
    """
    if optimizer is None:
        weights = list(model.parameters()) if hasattr(model, "parameters") else []
        if not weights:
            raise Error("the model has no parameters to train")
        optimizer = torch.optim.SGD(weights, _DEFAULT_LEARNING_RATE)
    return Model(model, options, Training(optimizer))
