"""The ops of torch_spline_conv."""

import torch
from torch import Tensor

from .extensions import extends


def _pieces(fraction: Tensor, degree: int) -> Tensor:
    """The uniform B-splines that are not zero at a point between two knots, by de Boor's recurrence."""
    zero = torch.zeros_like(fraction)
    pieces = [torch.ones_like(fraction)]
    for order in range(1, degree + 1):
        pairs = enumerate(zip([zero, *pieces], [*pieces, zero]))
        pieces = [((fraction + order - k) * left + (k + 1 - fraction) * right) / order for k, (left, right) in pairs]
    return torch.stack(pieces, -1)


@extends("torch_spline_conv::spline_basis")
def spline_basis(pseudo: Tensor, kernel_size: Tensor, is_open: Tensor, degree: int) -> tuple[Tensor, Tensor]:
    """Each edge's products of one spline for each axis, and their kernels. The first axis varies fastest."""
    scaled = pseudo * (kernel_size - degree * is_open.long())
    pieces = _pieces(scaled - scaled.floor(), degree)
    knots = (scaled.long().unsqueeze(2) + torch.arange(degree + 1)).fmod(kernel_size.unsqueeze(1))
    kernels = knots * (kernel_size.cumprod(0) // kernel_size).unsqueeze(1)
    basis, index = pieces[:, 0], kernels[:, 0]
    for axis in range(1, pseudo.shape[1]):
        basis = (pieces[:, axis].unsqueeze(2) * basis.unsqueeze(1)).flatten(1)
        index = (kernels[:, axis].unsqueeze(2) + index.unsqueeze(1)).flatten(1)
    return basis, index


@extends("torch_spline_conv::spline_weighting")
def spline_weighting(x: Tensor, weight: Tensor, basis: Tensor, index: Tensor) -> Tensor:
    shares = basis.new_zeros(x.shape[0], weight.shape[0]).scatter_add(1, index, basis)
    return (shares.unsqueeze(2) * x.unsqueeze(1)).flatten(1) @ weight.flatten(0, 1)
