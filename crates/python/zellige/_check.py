"""Compares all that a call on the tiles gives and changes with eager torch.

Eager torch rounds too, so the truth is taken from a run in f64. The device may stray from that some times as far as
eager torch does. Before a difference is reported, more eager runs with jittered rounding show how far that can be.

An update such as Adam's follows the sign of a gradient, which rounding decides if that is nearly zero. So a new weight
may also lie anywhere between those that slightly lower and slightly higher gradients give.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._arguments import Given
from ._cache import Entry
from ._capture.externals import overlapping
from ._errors import Mismatch
from ._job import Job
from ._reference import Arithmetic, Observation, Reference

# How many times as far as eager torch the device may stray.
_LEEWAY = 8
# Whatever eager torch does, the device may be off by this share of a tensor's largest element, or of its largest change.
_FLOORS = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_JITTERED_RUNS = 4


class Finding(NamedTuple):
    """One thing that the device gave."""

    name: str
    # Its key in an observation: a path, or the `id` of a tensor that was there before.
    key: str | int
    value: Any
    before: Tensor | None = None
    is_weight: bool = False

    def among(self, observation: Observation) -> Any:
        return observation.values.get(self.key) if isinstance(self.key, str) else observation.tensors.get(self.key)


def verify(job: Job, entry: Entry, given: Given) -> bool:
    """Raises `Mismatch` if the call differs. It changes nothing, and is false if the program does not serve."""
    outcome = entry.program.preview(given)
    if outcome is None:
        return False
    returned, before, after = outcome
    outputs = entry.outputs
    values = outputs.plain | dict(zip(outputs.paths, outputs.tensors(returned)))
    findings = [Finding(path, path, value) for path, value in values.items()]
    # Only the first process of a job knows what the first replica does to the buffers.
    is_followed = job.choices.processes is None or job.choices.processes.rank == 0
    # The device changes shared memory through one of the tensors that have it.
    changed = {id(old) for old, new in zip(before, after) if new is not old}
    groups = (set(map(id, group)) for group in overlapping(before))
    spared = {key for group in groups if group & changed for key in group - changed}
    for name, old, new in zip(entry.names, before, after):
        if (is_followed or old.requires_grad) and id(old) not in spared:
            findings.append(Finding(f"the new {name}", id(old), new.detach(), old.detach(), old.requires_grad))

    def observed(arithmetic: Arithmetic) -> Observation:
        return Reference(job, given, before, arithmetic).observe()

    samples = [observed(Arithmetic())]
    if missing := [path for path in samples[0].values if path.startswith("result") and path not in values]:
        raise Mismatch(f"eager torch gives {missing[0]}, and the device does not")
    try:
        truth = observed(Arithmetic(is_f64=True))
    except Exception as error:  # noqa: BLE001
        _native.log(f"the model does not run in f64, so its own types give the truth: {error!r}")
        truth = samples[0]
    differences = list(_differences(findings, truth, samples))
    if _in_any_process(job, bool(differences)):
        samples += [observed(Arithmetic(jitter=seed)) for seed in range(_JITTERED_RUNS)]
        floor = (
            max((_FLOORS.get(weight.dtype, 0.0) for weight in job.training.weights()), default=0.0)
            if job.training
            else 0.0
        )
        nudged = [observed(Arithmetic(nudge=sign * floor)) for sign in (-1, 1) if floor]
        differences = list(_differences(findings, truth, samples, nudged))
    if _in_any_process(job, bool(differences)):
        others = f" So do {len(differences) - 1} more, such as {differences[1][0]}." if differences[1:] else ""
        name, how = differences[0] if differences else ("a tensor", "That is in another process.")
        raise Mismatch(f"{name} differs from eager torch's. {how}{others}")
    return True


def _in_any_process(job: Job, holds: bool) -> bool:
    flag = torch.tensor(int(holds))
    if job.choices.processes:
        torch.distributed.all_reduce(flag)
    return bool(flag)


def _differences(
    findings: list[Finding], truth: Observation, samples: list[Observation], nudged: Sequence[Observation] = ()
) -> Iterator[tuple[str, str]]:
    for finding in findings:
        expected = finding.among(samples[0])
        if expected is None and not str(finding.key).startswith("result"):
            continue
        ends = [finding.among(each) for each in nudged if finding.is_weight]
        if how := _difference(finding, finding.among(truth), [finding.among(sample) for sample in samples], ends):
            yield finding.name, how


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value


def _difference(finding: Finding, truth: Any, samples: list[Any], ends: list[Tensor]) -> str | None:
    actual, truth, *samples = map(_as_tensor, [finding.value, truth, *samples])
    expected = samples[0]
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        is_equal = any(type(actual) is type(each) and actual == each for each in [truth, *samples])
        return None if is_equal else f"It is {actual!r}, not {expected!r}."
    if actual is expected or actual.layout != torch.strided:
        return None
    alike = [each for each in [truth, *samples] if isinstance(each, Tensor) and each.shape == actual.shape]
    if len(alike) <= len(samples):
        # Rounding decides a size, as it can that of a mask.
        is_unsettled = any(getattr(each, "shape", None) != expected.shape for each in [truth, *samples])
        return None if is_unsettled else f"Its shape is {list(actual.shape)}, not {list(expected.shape)}."
    if actual.dtype != expected.dtype and finding.before is None:
        return f"Its type is {actual.dtype}, not {expected.dtype}."
    if actual.is_floating_point():
        is_wrong = _strays(actual, finding.before, truth, samples, ends)
    else:
        is_settled = torch.stack([each == expected for each in alike]).all(0)
        is_wrong = (actual != expected) & is_settled
    if not is_wrong.any():
        return None
    gaps = (actual.double() - expected.double()).abs().nan_to_num(torch.inf)
    position = tuple(int(at) for at in torch.unravel_index(torch.where(is_wrong, gaps, -1).argmax(), actual.shape))
    count = f"{int(is_wrong.sum())} of {actual.numel()} elements differ"
    return f"{count}; at {list(position)} the device has {actual[position].item()!r}, and torch {expected[position].item()!r}."


def _strays(actual: Tensor, before: Tensor | None, truth: Tensor, samples: list[Tensor], ends: list[Tensor]) -> Tensor:
    """Where a float is further than rounding explains from the truth, and from all between any two `ends`."""
    if not actual.numel():
        return actual.bool()
    dtype = actual.dtype
    actual, truth = actual.double(), truth.double()
    is_explained = torch.zeros_like(actual, dtype=torch.bool)
    stray = torch.zeros_like(actual)
    for sample in (sample.double() for sample in samples):
        is_explained |= (actual == sample) | (actual.isnan() & sample.isnan())
        # Where one way to round overflows and another does not, anything can happen.
        is_explained |= sample.isfinite() != truth.isfinite()
        stray = stray.maximum(_finite(sample - truth).abs())
    typical = (stray / stray.max().clamp(min=1e-300)).square().mean().sqrt() * stray.max()
    size = _finite(truth if before is None else truth - before).abs().max()
    last_place = torch.finfo(dtype).eps * _finite(truth).abs().clamp(min=torch.finfo(dtype).tiny)
    tolerance = _LEEWAY * stray.maximum(typical) + _FLOORS[dtype] * size + last_place
    reach = torch.stack([truth, *(end.double() for end in ends)])
    nearest = actual.clamp(reach.amin(0), reach.amax(0))
    return ~(is_explained | ((actual - nearest).abs() <= tolerance))


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)
