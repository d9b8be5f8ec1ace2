"""The backward pass of a captured call, and the link between a torch optimiser and the device's update rules."""

from __future__ import annotations

import array
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._capture.bounded import Bounded
from ._capture.recording import Capture, Run, unseen
from ._native import Error, Graph


class Rule(NamedTuple):
    """How one kind of optimiser maps to a rule of the device's."""

    name: str
    # The key in the optimiser's state of each of the rule's slots, and the setting that the slot depends on.
    slots: dict[str, tuple[str, str | None]]


_MOMENTS: dict[str, tuple[str, str | None]] = {"mean": ("exp_avg", None), "square": ("exp_avg_sq", None)}
_MOMENTUM: dict[str, tuple[str, str | None]] = {"momentum": ("momentum_buffer", "momentum")}
LAMB = Rule("LAMB", _MOMENTS)

# By the function that takes the step eagerly. A subclass with a step of its own does something else.
RULES = {
    inspect.unwrap(torch.optim.SGD.step): Rule("SGD", _MOMENTUM),
    inspect.unwrap(torch.optim.Adam.step): Rule("Adam", _MOMENTS | {"max_square": ("max_exp_avg_sq", "amsgrad")}),
    inspect.unwrap(torch.optim.RMSprop.step): Rule(
        "RMSprop", _MOMENTUM | {"square": ("square_avg", None), "mean": ("grad_avg", "centered")}
    ),
}

_FLAGS = ("momentum", "nesterov", "decoupled_weight_decay", "amsgrad", "centered", "bias_correction", "maximize")


class Weight(NamedTuple):
    """One weight's update. `update.rs` reads these fields, and each number is the position of a parameter."""

    rule: str
    flags: list[str]
    value: int
    step: int | None
    slots: dict[str, int]
    hyper: dict[str, int]


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """The numbers that the rule needs. One that is 0 and would only cost cycles is left out."""
    numbers = {"learning_rate": group["lr"]}
    if "eps" in group:
        numbers["eps"] = group["eps"]
        numbers["beta1"], numbers["beta2"] = group.get("betas") or (0, group["alpha"])
    for name in ("weight_decay", "momentum", "dampening", "max_weight_norm"):
        if group.get(name):
            numbers[name] = group[name]
    return numbers


class Number:
    """A setting that the device reads on every call, so that a schedule needs no compilation."""

    def __init__(self) -> None:
        self.cell = array.array("d", [0])
        with unseen():
            self.tensor = torch.frombuffer(self.cell, dtype=torch.float64).view(())


def _feeds(earlier: Tensor, later: Tensor) -> bool:
    pending = [later.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return earlier.grad_fn in seen


def _is_one_number(tensor: Tensor) -> bool:
    return not isinstance(tensor, Bounded) and tensor.numel() == 1


def _losses(run: Run, results: Sequence[Tensor]) -> list[Tensor]:
    marked = [loss for loss in run.losses if loss.requires_grad]
    final = [loss for at, loss in enumerate(marked) if not any(_feeds(loss, later) for later in marked[at + 1 :])]
    scalars = [result for result in results if result.requires_grad and _is_one_number(result)]
    if not (final if run.losses else scalars):
        raise Error("a training model needs a loss that depends on a weight: return a scalar, or use identity_loss")
    return final or scalars[-1:]


class Training:
    def __init__(self, optimizer: Optimizer) -> None:
        rule = RULES.get(inspect.unwrap(type(optimizer).step))
        if rule is None:
            raise Error(f"zellige has SGD, Adam, AdamW, RMSprop and LAMB, and no {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._rule = rule
        self._numbers: dict[tuple[int | None, str], Number] = {}

    def _set(self, group: int | None, name: str, value: Any) -> None:
        number = self._numbers.get((group, name)) or self._numbers.setdefault((group, name), Number())
        number.cell[0] = value

    def refresh(self) -> list[Any]:
        """Hands the device the optimiser's current numbers, and returns the settings that decide the program."""
        optimizer = self.optimizer
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise Error("the optimiser's step runs on the tiles, so it cannot have hooks")
        # A scheduler warns unless it finds this.
        optimizer._opt_called = True  # type: ignore[attr-defined]
        max_grad_norm = getattr(optimizer, "max_grad_norm", None)
        settings: list[Any] = [self, max_grad_norm is None]
        if max_grad_norm is not None:
            self._set(None, "max_grad_norm", max_grad_norm)
        for position, group in enumerate(optimizer.param_groups):
            numbers = _hyperparameters(group)
            for name, value in numbers.items():
                self._set(position, name, value)
            settings += *numbers, [flag for flag in _FLAGS if group.get(flag)]
        return settings

    def weights(self) -> Iterator[tuple[int, Tensor]]:
        """Each of the optimiser's weights, with the position of its group."""
        for position, group in enumerate(self.optimizer.param_groups):
            yield from ((position, weight) for weight in group["params"])

    def gradients(self, run: Run, results: Sequence[Tensor], scale: Tensor) -> dict[Tensor, Tensor]:
        """Runs autograd. A weight that the loss does not depend on is left out, as torch's optimisers leave it."""
        losses = _losses(run, results)
        weights = [weight for _, weight in self.weights() if weight.requires_grad]
        seeds = tuple(scale.to(loss.dtype).expand(loss.shape) for loss in losses)
        # `autograd.grad` would leave the function mode, which must see what custom backward functions read.
        found = torch.autograd.graph._engine_run_backward(
            tuple(losses), seeds, False, False, tuple(weights), True, accumulate_grad=False
        )
        gradients = {weight: gradient for weight, gradient in zip(weights, found) if gradient is not None}
        if not gradients:
            raise Error("the loss has no gradient for any of the optimiser's weights")
        return gradients

    def _state(self, weight: Tensor, group: dict[str, Any]) -> tuple[dict[str, Tensor], Tensor | None]:
        """The rule's slots and the count of steps, which are made as torch would make them."""
        keys = {slot: key for slot, (key, needs) in self._rule.slots.items() if needs is None or group.get(needs)}
        if not keys:
            return {}, None
        state = self.optimizer.state[weight]
        # SGD only counts so that dampening can spare the first step.
        if self._rule.name != "SGD" or group["dampening"]:
            taken = state.get("step", float(state.get("momentum_buffer") is not None))
            state["step"] = taken if isinstance(taken, Tensor) else torch.tensor(float(taken))
        for key in keys.values():
            if state.get(key) is None:
                state[key] = torch.zeros_like(weight)
        return {slot: state[key] for slot, key in keys.items()}, state.get("step")

    def finish(self, capture: Capture, gradients: dict[Tensor, Tensor]) -> tuple[Graph, list[tuple[int, int]]]:
        """Ends a capture with the update. Also returns the step counts that follow another, so need not be computed."""
        tensors = capture.tensors
        names = {id(external.tensor): external.name for external in tensors.externals}
        numbers = {key: number.tensor for key, number in self._numbers.items()}
        leaders: dict[float, Tensor] = {}
        followers: list[tuple[int, int]] = []
        updates: list[Weight] = []
        slots = []
        capture.recorder.locate("update", "optimizer", *capture.origins.current()[1:])
        for position, weight in ((position, weight) for position, weight in self.weights() if weight in gradients):
            group = self.optimizer.param_groups[position]
            name = names.get(id(weight), f"weight {len(updates)}")
            state, step = self._state(weight, group)
            leader = step if step is None else leaders.setdefault(float(step), step)
            counter = None if leader is None else tensors.parameter(leader, f"optimizer.step.{name}")
            if step is not None and counter is not None and step is not leader:
                followers.append((tensors.declare(step, "step"), list(tensors.parameters)[counter]))
            hyper = {key: numbers[position, key] for key in _hyperparameters(group)}
            slots.append(tensors.slot(gradients[weight]))
            updates.append(
                Weight(
                    rule=self._rule.name,
                    flags=[flag for flag in _FLAGS if group.get(flag)],
                    value=tensors.parameter(weight, name),
                    step=counter,
                    slots={slot: tensors.parameter(value, f"optimizer.{slot}.{name}") for slot, value in state.items()},
                    hyper={
                        key: tensors.parameter(value, f"optimizer.{key}.{position}") for key, value in hyper.items()
                    },
                )
            )
        clips = getattr(self.optimizer, "max_grad_norm", None) is not None
        max_grad_norm = tensors.parameter(numbers[None, "max_grad_norm"], "optimizer.max_grad_norm") if clips else None
        return capture.recorder.finish_step(slots, updates, max_grad_norm), followers

    def containers(self) -> list[Any]:
        """What a program's watch must hold, apart from the groups, whose numbers may change."""
        optimizer = self.optimizer
        groups = optimizer.param_groups
        roots = [(vars(optimizer), "state"), (vars(optimizer), "param_groups"), optimizer.state, groups]
        members = [part for group in groups for part in ((group, "params"), group["params"])]
        return [*roots, *members, *optimizer.state.values()]
