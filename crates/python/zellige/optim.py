"""torch's optimisers with PopTorch's extra arguments, and LAMB. All work eagerly too."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native, _training
from ._capture.recording import Run
from ._model import Model
from ._native import Error

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]

# These choose how PopTorch stores what zellige always computes in at least f32.
_IGNORED = "accum_type first_order_momentum_accum_type second_order_momentum_accum_type velocity_accum_type".split()
_IGNORED += ["velocity_scaling", "use_combined_accum"]


class Optimizer(torch.optim.Optimizer):
    """What the optimisers here share.

    `max_grad_norm` clips the joint norm of all gradients. `loss_scaling` multiplies the loss on the device, and is
    divided out before the update.
    """

    def __init__(
        self, *args: Any, max_grad_norm: float | None = None, loss_scaling: float | None = None, **kwargs: Any
    ) -> None:
        for name in _IGNORED:
            if kwargs.pop(name, None) is not None:
                _native.log(f"the optimiser's {name} changes nothing in zellige")
        if kwargs.pop("use_tf_variant", False) or kwargs.pop("bias_correction", None) is False:
            raise Error("zellige has torch's RMSprop and AdamW, and not PopTorch's variants of them")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise Error(f"max_grad_norm is {max_grad_norm}, but must be positive")
        super().__init__(*args, **{name: value for name, value in kwargs.items() if value is not None})
        self.max_grad_norm = max_grad_norm
        self.loss_scaling = 1.0 if loss_scaling is None else loss_scaling

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "loss_scaling": self.loss_scaling}

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]


def _clipping(base: type[torch.optim.Optimizer]) -> Callable[..., Any]:
    """A step that clips the gradients first, and that the device takes as it takes the step of `base`."""

    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._weights(), self.max_grad_norm)
        base.step(self)
        return loss

    _training.RULES[step] = _training.RULES[inspect.unwrap(base.step)]
    return step


class SGD(Optimizer, torch.optim.SGD):
    step = _clipping(torch.optim.SGD)


class Adam(Optimizer, torch.optim.Adam):
    step = _clipping(torch.optim.Adam)


class AdamW(Optimizer, torch.optim.AdamW):
    step = _clipping(torch.optim.AdamW)


class RMSprop(Optimizer, torch.optim.RMSprop):
    step = _clipping(torch.optim.RMSprop)


class _GivenGradients(_training.Training):
    """An update by the gradients that the model returns, one for each of the optimiser's weights."""

    def gradients(self, run: Run, results: Sequence[Tensor], scale: Tensor) -> dict[Tensor, Tensor]:
        weights = [weight for _, weight in self.weights() if weight.grad is not None]
        return {weight: gradient * scale for weight, gradient in zip(weights, results)}


class LAMB(Optimizer):
    """Adam, with each weight's step scaled to that weight's norm. torch has none, so an eager step runs on the tiles."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        bias_correction: bool = True,
        max_weight_norm: float | None = None,
        **extras: Any,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise Error("LAMB's settings cannot be negative, and its betas must be below 1")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, defaults | {"bias_correction": bias_correction, "max_weight_norm": max_weight_norm}, **extras
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = [weight.grad for weight in self._weights()]
        if any(gradient is not None for gradient in gradients):
            if "_update" not in vars(self):
                self._update = Model(lambda *given: given, None, _GivenGradients(self))
            self._update(*gradients)
        return loss


_training.RULES[LAMB.step] = _training.LAMB
