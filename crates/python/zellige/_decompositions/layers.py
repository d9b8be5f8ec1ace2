"""Norms and losses."""

import math
from typing import Any

import torch
from torch import Tensor

from .._capture import primitives
from .registry import along, aten, decomposes, iota, widened

_NONE, _MEAN, _SUM = range(3)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, and the mean, the variance and the inverse deviation with their axes kept."""
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = centred.square().mean(dims, keepdim=True)
    scale = (variance + eps).rsqrt()
    return centred * scale, mean, variance, scale


def _per_channel(vector: Tensor | None, rank: int) -> Any:
    return None if vector is None else along(widened(vector), 1, rank)


@decomposes(aten.native_batch_norm.default)
def batch_norm(
    self: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x = widened(self)
    rank = x.dim()
    weight, bias = _per_channel(weight, rank), _per_channel(bias, rank)
    if not training:
        scale = (_per_channel(running_var, rank) + eps).rsqrt()
        result = _affine((x - _per_channel(running_mean, rank)) * scale, weight, bias)
        return result.to(self.dtype), x.new_zeros(0), x.new_zeros(0)
    dims = [0, *range(2, rank)]
    standard, mean, variance, scale = _standardized(x, dims, eps)
    if running_mean is not None:
        count = x.new_full((), math.prod(x.shape[dim] for dim in dims))
        running_mean.copy_(running_mean * (1 - momentum) + mean.flatten() * momentum)
        running_var.copy_(running_var * (1 - momentum) + variance.flatten() * (count / (count - 1) * momentum))
    return _affine(standard, weight, bias).to(self.dtype), mean.flatten(), scale.flatten()


@decomposes(aten.native_batch_norm_backward)
def batch_norm_backward(gradient: Tensor, self: Tensor, weight: Any, *saved: Any) -> tuple[Tensor | None, ...]:
    running_mean, running_var, mean, scale, training, eps, wanted = saved
    if not training:
        mean, scale = running_mean, (widened(running_var) + eps).rsqrt()
    rank = self.dim()
    dims = [0, *range(2, rank)]
    gradient, scale = widened(gradient), _per_channel(scale, rank)
    standard = (widened(self) - _per_channel(mean, rank)) * scale
    of_bias = gradient.sum(dims, keepdim=True)
    of_weight = (gradient * standard).sum(dims, keepdim=True)
    if training:
        count = math.prod(self.shape[dim] for dim in dims)
        gradient = gradient - of_bias / count - standard * (of_weight / count)
    of_input = gradient * _affine(scale, _per_channel(weight, rank), None)
    dtype = self.dtype if weight is None else weight.dtype
    gradients = of_input.to(self.dtype), of_weight.flatten().to(dtype), of_bias.flatten().to(dtype)
    return tuple(result if is_wanted else None for result, is_wanted in zip(gradients, wanted))


@decomposes(aten.native_layer_norm)
def layer_norm(self: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    if list(self.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"a tensor of shape {list(self.shape)} does not end in {list(shape)}")
    standard, mean, _, scale = _standardized(widened(self), list(range(-len(shape), 0)), eps)
    return _affine(standard, weight, bias).to(self.dtype), mean, scale


def _class_weights(self: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """Where each sample's class is among the scores, and the weight of each sample. No label is looked up."""
    axis = min(1, self.dim() - 1)
    counts = target != ignored
    labels = primitives.position(torch.where(counts, target, 0), self.shape[axis], False, True)
    labels = torch.where(counts, labels, -1).int()
    is_label = labels.unsqueeze(axis) == along(iota(self.shape[axis]).int(), axis, self.dim())
    if weight is None:
        return is_label, counts.to(self.dtype)
    return is_label, torch.where(is_label, along(weight, axis, self.dim()), 0).sum(axis)


@decomposes(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(self: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    axis = min(1, self.dim() - 1)
    target = target.view(()) if self.dim() == 1 else target
    if self.dim() > 1 and self.shape[0] != target.shape[0]:
        raise ValueError(f"there are {self.shape[0]} rows of scores and {target.shape[0]} targets")
    is_label, weights = _class_weights(self, target, weight, ignored)
    losses = -torch.where(is_label, self, 0).sum(axis)
    losses = losses if weight is None else losses * weights
    total = widened(weights).sum()
    if reduction != _NONE:
        losses = widened(losses).sum() / (total if reduction == _MEAN else 1)
    return losses.to(self.dtype), total.to(self.dtype)


@decomposes(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    gradient: Tensor, self: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    is_label, weights = _class_weights(self, target.view(()) if self.dim() == 1 else target, weight, ignored)
    share = -gradient / total if reduction == _MEAN else -gradient
    share = share if weight is None else share * weights
    return torch.where(is_label, share.unsqueeze(min(1, self.dim() - 1)) if share.dim() else share, 0)


@decomposes(aten._log_softmax_backward_data)
def log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient = widened(gradient)
    return (gradient - widened(output).exp() * gradient.sum(dim, keepdim=True)).to(dtype)


@decomposes(aten._softmax_backward_data)
def softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient, output = widened(gradient), widened(output)
    return (output * (gradient - (gradient * output).sum(dim, keepdim=True))).to(dtype)
