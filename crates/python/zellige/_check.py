"""Compares a call on the tiles with eager torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ._capture.recording import DECOMPOSITIONS, Run
from ._capture.schemas import functional, schema_of
from ._capture.stable import STABLE
from ._errors import Mismatch
from ._program import Job, first_parts, leaving_no_trace, plain_kernels
from ._structure import Structure, flatten, opaque_parts, unflatten
from ._watch import Watched

# How far an element may be from eager torch's, as a share of the largest one.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A gradient sums over the batch, and takes another path wherever rounding crosses a kink such as ReLU's.
_GRADIENT_SLACK = 10


class Reference(Run):
    """Eager torch, except that random ops draw what the device does, and sorts are stable."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return STABLE.get(op, op)(*args, **kwargs)
        with self:
            if own := DECOMPOSITIONS.get(op) or DECOMPOSITIONS.get(op.overloadpacket):
                return own(*args, **kwargs)
            if schema_of(op).writes_self and (plain := functional(op)):
                return args[0].copy_(plain(*args, **kwargs))
            return decomposition_table.get(op, op.decompose)(*args, **kwargs)


def for_one_part(job: Job) -> Job:
    """A job whose gradients are as eager torch's."""
    return replace(job, choices=replace(job.choices.for_one_part(), loss_scale=None, automatic_loss_scaling=False))


def expected(job: Job, arguments: Structure, tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Eager torch's results, and its gradient for each weight. Nothing is changed."""
    watched = Watched([job.model, *opaque_parts(arguments)])
    run = Reference(job.model, job.seed)
    copies = first_parts(tensors, 1, watched)
    results: list[Tensor] = []
    needs_grad = bool(job.training) or torch.is_grad_enabled()
    try:
        with plain_kernels(), leaving_no_trace(watched), run.activated(), torch.set_grad_enabled(needs_grad):
            args, kwargs = unflatten(arguments, iter(copies))
            flatten(job.model(*args, **kwargs or {}), results)
            # A reversible layer frees its results in the backward pass.
            kept = [result.detach().clone() for result in results]
            gradients = job.training.gradients(run, results, torch.ones(())) if job.training else {}
    finally:
        watched.undo()
        watched.undo_draws()
    names = {key: name for key, (name, _) in watched.tensors.items()}
    return kept, {names.get(id(weight), f"weight {at}"): found for at, (weight, found) in enumerate(gradients.items())}


def _largest(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _compare(name: str, actual: Tensor, wanted: Tensor, scale: float, narrowest: float) -> None:
    tolerance = max(_TOLERANCES[wanted.dtype], narrowest) * scale if wanted.is_floating_point() else 0
    try:
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance, equal_nan=True)
    except AssertionError as difference:
        raise Mismatch(f"{name} differs from eager torch's. {' '.join(str(difference).split())}") from None


def compare(actual: list[Tensor], results: list[Tensor], gradients: dict[str, Tensor], given: Sequence[Tensor]) -> None:
    """`actual` has the results, then any new attributes, and last the gradients."""
    dtypes = [tensor.dtype for tensor in [*given, *gradients.values()]]
    dtypes += [torch.get_autocast_dtype("cpu")] * torch.is_autocast_enabled("cpu")
    narrowest = max((_TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)
    for position, (mine, theirs) in enumerate(zip(actual, results)):
        _compare(f"result {position}", mine, theirs, _largest(theirs), narrowest)
    # A gradient that should be zero is all rounding, so the largest of all sets the scale.
    scale = _GRADIENT_SLACK * max(map(_largest, gradients.values()), default=0)
    for mine, (name, theirs) in zip(actual[len(actual) - len(gradients) :], gradients.items()):
        _compare(f"the gradient of {name}", mine, theirs, scale, narrowest)
