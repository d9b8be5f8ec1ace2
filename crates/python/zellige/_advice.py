"""Captures a model again as each remedy would leave it. `advice.rs` chooses the remedies, and tries them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from . import _native
from ._annotations import recomputationCheckpoint
from ._arguments import Arguments, Given
from ._capture.recording import Approach
from ._job import Job
from ._program import Recording
from ._room import History
from ._session import record
from ._training import Training


class Trial(NamedTuple):
    """A capture that is ready to compile. `advice.rs` reads these fields."""

    graph: _native.Graph
    settings: _native.Settings
    inputs: list[Tensor]
    # Gives an optimiser's new state its first values, and so its memory.
    fill: Callable[[], None]

    @classmethod
    def of(cls, recording: Recording) -> Trial:
        return cls(recording.graph, recording.settings, recording.inputs, recording.new_state.fill)


class Subject:
    """A call of a model. `advice.rs` reads its fields, and asks for it with changes."""

    def __init__(self, job: Job, given: Given, recording: Recording, history: History) -> None:
        self._history = history
        self._will_run = not recording.left_out
        self._job = job
        self._given = given
        self.trial = Trial.of(recording)
        self.host_work = recording.host_work
        # The name of each input that could be a constant.
        self.arguments = [
            name if position in recording.assumptions.arguments and not self._changes_size(name) else None
            for position in recording.roles.inputs
            for name in [recording.assumptions.names[position]]
        ]
        layers = _Layers.of(job.model)
        self.layers = layers and str(layers)

    def _changes_size(self, path: str) -> bool:
        extents = (extent for call in self._history.calls[-1:] for extent in call if extent.path == path)
        return any(map(self._history.has_changed, extents))

    def changed(
        self, constants: Sequence[int] = (), half: bool = False, checkpoints: bool = False, **choices: Any
    ) -> Trial | None:
        """The trial after these changes and with these fields of `Choices`, or `None` if the model does not allow it."""
        job, given = self._job, self._given
        wants_room = "bound_sizes" in choices
        if wants_room and (job.choices.bound_sizes or not self._history.keeps_changing):
            return None
        names = dict.fromkeys([*job.choices.constant_inputs, *(self.arguments[position] for position in constants)])
        choices["constant_inputs"] = tuple(names)
        if half and job.training:
            choices["automatic_loss_scaling"] = True
        try:
            if half:
                given = _half_arguments(job, given)
            if half or checkpoints:
                job = _on_a_copy(job, half)
            if checkpoints and (layers := _Layers.of(job.model)):
                layers.pin_outputs()
            job = dataclasses.replace(job, choices=dataclasses.replace(job.choices, **choices))
            job.surroundings()
            recording = record(job, given, Approach(history=self._history.copy(), will_run=self._will_run))
        except Exception as error:  # noqa: BLE001
            _native.log(f"a remedy does not suit the model: {error!r}")
            return None
        # Room is no help to a model that needs the value of a size.
        room = recording.assumptions.room
        return None if wants_room and (not room or room.rules.pinned) else Trial.of(recording)


class _Layers(NamedTuple):
    """Every `stride`-th layer of a list."""

    path: str
    container: torch.nn.ModuleList | torch.nn.Sequential
    stride: int

    @classmethod
    def of(cls, model: Any) -> _Layers | None:
        """The longest of the lists that hold at least half as many weights as any."""
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        lists = [
            (path, each, sum(weight.numel() for weight in each.parameters() if not is_lazy(weight)))
            for path, each in modules
            if isinstance(each, (torch.nn.ModuleList, torch.nn.Sequential)) and len(each) > 1
        ]
        if not lists:
            return None
        most = max(weights for *_, weights in lists)
        path, container, _ = max((each for each in lists if 2 * each[2] >= most), key=lambda each: len(each[1]))
        # A checkpoint after every single op would keep all that was kept before.
        are_blocks = all(layer._modules for layer in container if layer is not None)
        return cls(path, container, 1 if are_blocks else math.isqrt(len(container)))

    def pin_outputs(self) -> None:
        for layer in list(self.container)[self.stride - 1 :: self.stride]:
            layer.register_forward_hook(lambda _layer, _inputs, outputs: recomputationCheckpoint(outputs))

    def __str__(self) -> str:
        names = self.path.split(".") if self.path else []
        whole = "model" + "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in names)
        return whole if self.stride == 1 else f"list({whole})[{self.stride - 1}::{self.stride}]"


def _half_arguments(job: Job, given: Given) -> Given:
    arguments = Arguments(job.model, given)
    return arguments.copies([each.half() if each.dtype == torch.float32 else each for each in arguments.tensors])


def _on_a_copy(job: Job, in_half: bool) -> Job:
    if not isinstance(job.model, torch.nn.Module):
        return job
    copies: dict[int, Any] = {}
    model = copy.deepcopy(job.model, copies)
    if in_half:
        model.half()
    return Job(model, job.choices, job.seed, job.training and Training(_optimizer_of(copies, job.training.optimizer)))


def _optimizer_of(copies: dict[int, Any], optimizer: Optimizer) -> Optimizer:
    """An optimiser with the same settings and no state, for the copies of the weights."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=collections.defaultdict(dict))
    twin._optimizer_step_pre_hooks = collections.OrderedDict()
    twin._optimizer_step_post_hooks = collections.OrderedDict()
    twin._optimizer_state_dict_post_hooks = collections.OrderedDict()
    vars(twin).pop("step", None)
    twin.param_groups = [
        group | {"params": [copies[id(weight)] for weight in group["params"]]} for group in optimizer.param_groups
    ]
    return twin
