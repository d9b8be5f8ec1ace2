"""Captures a model again as each remedy would leave it. `advice.rs` chooses the remedies, and tries them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from . import _native
from ._program import Job, Recording
from ._structure import flatten, unflatten
from ._training import Training

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Trial(NamedTuple):
    """A capture that is ready to compile. `advice.rs` reads these fields."""

    graph: _native.Graph
    settings: _native.Settings
    inputs: list[Tensor]

    @classmethod
    def of(cls, job: Job, recording: Recording) -> Trial:
        return cls(recording.graph, job.settings, [recording.tensors[position] for position in recording.roles.inputs])


class Subject:
    """A call of a model. Each method gives its trial after one change, or `None` if the model does not allow that."""

    def __init__(
        self, job: Job, given: Arguments, recording: Recording, capture: Callable[[Job, Arguments], Recording]
    ) -> None:
        self._job = job
        self._given = given
        self._capture = capture
        self.trial = Trial.of(job, recording)
        names = _argument_names(job.model, given)
        self.arguments = [names.get(id(tensor)) for tensor in self.trial.inputs]

    def with_constants(self, inputs: list[int]) -> Trial | None:
        names = dict.fromkeys([*self._job.choices.constant_inputs, *(self.arguments[position] for position in inputs)])
        return self.with_choice("constant_inputs", tuple(names))

    def with_choice(self, name: str, value: Any) -> Trial | None:
        choices = dataclasses.replace(self._job.choices, **{name: value})
        return self._tried(lambda: (dataclasses.replace(self._job, choices=choices), self._given))

    def in_half(self) -> Trial | None:
        return self._tried(lambda: (_half_job(self._job), _half_arguments(self._given)))

    def _tried(self, changed: Callable[[], tuple[Job, Arguments]]) -> Trial | None:
        try:
            job, given = changed()
            return Trial.of(job, self._capture(job, given))
        except Exception as error:  # noqa: BLE001
            _native.log(f"a remedy does not suit the model: {error!r}")
            return None


def _argument_names(model: Callable[..., Any], given: Arguments) -> dict[int, str]:
    """For the `id` of each tensor that `constantInput` can reach, the parameter of `forward` that it is in."""
    try:
        bound = inspect.signature(getattr(model, "forward", model)).bind(*given[0], **given[1])
    except (TypeError, ValueError):
        return {}
    return {id(leaf): name for name, value in bound.arguments.items() for leaf in tree_leaves(value)}


def _half_arguments(given: Arguments) -> Arguments:
    tensors: list[Tensor] = []
    structure = flatten(given, tensors)
    halves = {id(tensor): tensor.half() if tensor.dtype == torch.float32 else tensor for tensor in tensors}
    args, kwargs = unflatten(structure, (halves[id(tensor)] for tensor in tensors))
    return args, kwargs


def _half_job(job: Job) -> Job:
    """The job of an f16 copy of the model."""
    copies: dict[int, Any] = {}
    model = copy.deepcopy(job.model, copies).half() if isinstance(job.model, torch.nn.Module) else job.model
    if job.training is None:
        return dataclasses.replace(job, model=model)
    training = Training(_optimizer_of(copies, job.training.optimizer))
    return Job(model, dataclasses.replace(job.choices, automatic_loss_scaling=True), job.seed, training)


def _optimizer_of(copies: dict[int, Any], optimizer: Optimizer) -> Optimizer:
    """An optimiser with the same settings and no state, for the copies of the weights."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=collections.defaultdict(dict))
    twin.param_groups = [
        group | {"params": [copies[id(weight)] for weight in group["params"]]} for group in optimizer.param_groups
    ]
    return twin
