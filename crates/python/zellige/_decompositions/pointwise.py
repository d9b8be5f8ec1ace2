"""Elementwise ops and products that are a few primitives."""

import math
from typing import Any

import torch
from torch import Tensor

from .._capture.run import unseen
from .registry import aten, decomposes, widened

prims = torch.ops.prims


def _as_float(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    """The highest power comes first."""
    total = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@decomposes(prims.convert_element_type)
def convert_element_type(self: Tensor, dtype: torch.dtype) -> Tensor:
    return self.to(dtype)


@decomposes(aten.masked_fill.Tensor)
def masked_fill(self: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(self.dtype), self)


@decomposes(aten.leaky_relu)
def leaky_relu(self: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(self > 0, self, self * slope)


@decomposes(aten.leaky_relu_backward)
def leaky_relu_backward(gradient: Tensor, self: Tensor, slope: float, _is_result: bool) -> Tensor:
    return torch.where(self > 0, gradient, gradient * slope)


@decomposes(aten.softshrink_backward, aten.hardshrink_backward)
def shrink_backward(gradient: Tensor, self: Tensor, threshold: float) -> Tensor:
    return torch.where(self.abs() <= threshold, 0, gradient)


@decomposes(aten.frac)
def frac(self: Tensor) -> Tensor:
    return self - self.trunc()


@decomposes(aten.softshrink)
def softshrink(self: Tensor, threshold: float = 0.5) -> Tensor:
    return torch.where(self.abs() <= threshold, 0, self - self.sign() * threshold)


@decomposes(aten.erfinv)
def erfinv(self: Tensor) -> Tensor:
    """Winitzki's approximation, which Newton's method then makes exact."""
    y = self.double()
    log = (-y * y).log1p()
    middle = 2 / (math.pi * 0.147) + log / 2
    x = y.sign() * ((middle * middle - log / 0.147).sqrt() - middle).sqrt()
    for _ in range(3):
        x = x - (x.erf() - y) * (x * x).exp() * (math.sqrt(math.pi) / 2)
    return torch.where(y.abs() == 1, y * math.inf, x).copysign(y).to(_as_float(self).dtype)


# The series in 1 / x² that follow, from the Bernoulli numbers, are exact in f64 from about here on.
_ASYMPTOTIC_FROM = 10
_LGAMMA_SERIES = [1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12]
_DIGAMMA_SERIES = [1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0]


@decomposes(aten.lgamma)
def lgamma(self: Tensor) -> Tensor:
    given = self.double()
    x = torch.where(given < 0.5, 1 - given, given)
    far = x + _ASYMPTOTIC_FROM
    stirling = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + _polynomial(far**-2, _LGAMMA_SERIES) / far
    result = stirling - sum((x + step).log() for step in range(_ASYMPTOTIC_FROM))
    reflected = math.log(math.pi) - (math.pi * (given - given.round())).sin().abs().log() - result
    return torch.where(given.isinf(), math.inf, torch.where(given < 0.5, reflected, result)).to(_as_float(self).dtype)


@decomposes(aten.digamma)
def digamma(self: Tensor) -> Tensor:
    given = self.double()
    x = torch.where(given < 0, 1 - given, given)
    far = x + _ASYMPTOTIC_FROM
    series = far.log() - 0.5 / far - _polynomial(far**-2, _DIGAMMA_SERIES)
    result = series - sum(1 / (x + step) for step in range(_ASYMPTOTIC_FROM))
    reflected = torch.where(given == given.round(), math.nan, result - math.pi / (math.pi * given).tan())
    return torch.where(given < 0, reflected, result).to(_as_float(self).dtype)


@decomposes(aten.signbit)
def signbit(self: Tensor) -> Tensor:
    return torch.ones_like(self).copysign(self) < 0 if self.is_floating_point() else self < 0


@decomposes(aten.hypot)
def hypot(self: Tensor, other: Tensor) -> Tensor:
    return (self.double().square() + other.double().square()).sqrt().to(torch.result_type(self, other))


@decomposes(aten.fmax)
def fmax(self: Tensor, other: Tensor) -> Tensor:
    return torch.where((self >= other) | other.isnan(), self, other)


@decomposes(aten.fmin)
def fmin(self: Tensor, other: Tensor) -> Tensor:
    return torch.where((self <= other) | other.isnan(), self, other)


@decomposes(aten.angle)
def angle(self: Tensor) -> Tensor:
    x = _as_float(self)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _scaled_sum(self: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    scaled = product.mul(alpha)
    return scaled if beta == 0 else scaled + self.mul(beta)


@decomposes(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(self: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    multiply = torch.bmm if a.dim() == 3 else mv if b.dim() == 1 else torch.mm
    return _scaled_sum(self, multiply(a, b), beta, alpha)


@decomposes(aten.addbmm)
def addbmm(self: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _scaled_sum(self, torch.bmm(a, b).sum(0), beta, alpha)


@decomposes(aten.mv)
def mv(self: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(self, vector.unsqueeze(1)).squeeze(1)


@decomposes(aten.dot, aten.vdot)
def dot(self: Tensor, other: Tensor) -> Tensor:
    return (widened(self) * widened(other)).sum().to(self.dtype)


@decomposes(aten._trilinear)
def trilinear(*args: Any) -> Tensor:
    """`F.bilinear` and its gradients: three tensors, the axes that each lacks, and the axes that are summed."""
    factors, lacking, summed = args[:3], args[3:6], args[6]
    axes = range(factors[0].dim() + len(lacking[0]))
    operands = [(factor, [axis for axis in axes if axis not in gaps]) for factor, gaps in zip(factors, lacking)]
    return torch.einsum(*(part for pair in operands for part in pair), [axis for axis in axes if axis not in summed])


def _within_range(x: Tensor, limit: Any, side: str) -> Any:
    """Versions of torch wrap, saturate or refuse a limit that the tensor's integers cannot hold, so torch is asked."""
    if type(limit) is not int or x.is_floating_point() or x.dtype == torch.bool:
        return limit
    span = torch.iinfo(x.dtype)
    if span.min <= limit <= span.max:
        return limit
    with unseen():
        return int(torch.tensor(span.min if side == "min" else span.max, dtype=x.dtype).clamp(**{side: limit}))


@decomposes(aten.clamp.default)
def clamp(self: Tensor, min: Any = None, max: Any = None) -> Any:
    low, high = _within_range(self, min, "min"), _within_range(self, max, "max")
    return NotImplemented if low is min and high is max else self.clamp(low, high)


@decomposes(aten.clamp_min.default)
def clamp_min(self: Tensor, min: Any) -> Any:
    return clamp(self, min=min)


@decomposes(aten.clamp_max.default)
def clamp_max(self: Tensor, max: Any) -> Any:
    return clamp(self, max=max)
