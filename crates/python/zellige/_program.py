"""Captures one call of a model, and binds what was recorded to a compiled program."""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from . import _decompositions, _native  # noqa: F401
from ._capture.functions import Functions
from ._capture.recording import Capture, unseen
from ._errors import refusal
from ._native import Error
from ._options import Choices
from ._structure import TENSOR, Same, Structure, flatten, opaque_parts, unflatten
from ._training import Training
from ._watch import Watched

# A capture sets some of torch's global flags.
_ONE_CAPTURE = threading.RLock()


class Purpose(enum.Enum):
    CALL = enum.auto()
    # The results, and then the gradients, with no update.
    GRADIENTS = enum.auto()
    # What Python read from tensors, with no guards.
    READS = enum.auto()


class Roles(NamedTuple):
    """What each of a program's tensors is. `program.rs` reads and explains these fields."""

    arguments: list[int]
    replaceable: list[int]
    inputs: list[int]
    parameters: list[int]
    twins: list[tuple[int, int]]
    followers: list[tuple[int, int]]


@dataclass
class Job:
    """A model, and how it is run."""

    model: Callable[..., Any]
    choices: Choices
    seed: Tensor
    training: Training | None
    settings: _native.Settings = field(init=False)

    def __post_init__(self) -> None:
        self.settings = self.choices.settings()


@dataclass
class Outputs:
    """How a call's results and side effects are made from the tensors that the device returns."""

    structure: Structure
    effects: list[tuple[Callable[[Any], object], Structure]]
    # For each tensor, the axes whose sizes come after it.
    bounded: list[list[int]]

    def __post_init__(self) -> None:
        self.is_one_tensor = self.structure is TENSOR and not self.effects and self.bounded == [[]]

    def tensors(self, returned: list[Tensor]) -> Iterator[Tensor]:
        remaining = iter(returned)
        for axes in self.bounded:
            tensor = next(remaining)
            for axis in axes:
                tensor = tensor.narrow(axis, 0, int(next(remaining)))
            yield tensor.contiguous() if axes else tensor

    def deliver(self, returned: list[Tensor]) -> Any:
        tensors = self.tensors(returned)
        result = unflatten(self.structure, tensors)
        for apply, structure in self.effects:
            apply(unflatten(structure, tensors))
        return result


@dataclass
class Recording:
    graph: _native.Graph
    tensors: list[Tensor]
    roles: Roles
    containers: list[Any]
    outputs: Outputs
    # What Python was given for each read.
    reads: list[Tensor]
    # A model that draws Python's random numbers does something else on every call.
    is_reusable: bool

    def bind(self, executable: _native.Executable) -> _native.Program:
        return _native.Program(executable, self.tensors, self.roles, self.containers)


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Keeps torch and PyG from fused kernels, and from choosing kernels by timing them or by reading data."""
    with _ONE_CAPTURE, ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        stack.enter_context(torch.autograd._force_original_view_tracking(True))  # type: ignore[attr-defined]
        backend: Any = sys.modules.get("torch_geometric.backend")
        if backend:
            stack.callback(setattr, backend, "use_segment_matmul", backend.use_segment_matmul)
            backend.use_segment_matmul = False
        splines = sys.modules.get("torch_geometric.nn.conv.spline_conv")
        for name in ("spline_basis", "spline_weighting"):
            # These wrap one op each in TorchScript, where no mode would see it.
            if scripted := getattr(splines, name, None):
                stack.callback(setattr, splines, name, scripted)
                setattr(splines, name, getattr(torch.ops.torch_spline_conv, name))
        # A cast that autocast keeps would hide the weight that it came from.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


def first_parts(tensors: Sequence[Tensor], parts: int, watched: Watched) -> list[Tensor]:
    """Copies of the arguments for eager torch to run on, in the same layout. One tensor given twice stays one."""
    copies = {key: tensor for key, (_, tensor) in watched.tensors.items() if parts == 1}
    for position, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or not tensor.is_cpu:
            raise Error(f"tensors must be dense and on the CPU, and one is {tensor.layout} on {tensor.device}")
        if parts > 1 and (tensor.dim() == 0 or len(tensor) % parts):
            shape = list(tensor.shape)
            raise Error(
                f"argument {position} has the shape {shape}, whose first axis does not divide into {parts} parts"
            )
        if id(tensor) not in copies:
            part = tensor.detach()[: len(tensor) // parts] if parts > 1 else tensor.detach()
            strides = part.stride() if all(part.stride()) else part.contiguous().stride()
            copy = torch.empty_strided(part.shape, strides, dtype=part.dtype).copy_(part)
            with torch.enable_grad():
                copy.requires_grad_(tensor.requires_grad)
                copies[id(tensor)] = copy if tensor.is_leaf else copy.clone()
    return [copies[id(tensor)] for tensor in tensors]


@contextmanager
def leaving_no_trace(watched: Watched) -> Iterator[None]:
    """Puts back the elements of every tensor that eager torch could change."""
    tensors = [tensor for _, tensor in watched.tensors.values() if not torch.nn.parameter.is_lazy(tensor)]
    backups = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, backup in zip(tensors, backups):
            if tensor.layout == torch.strided and not tensor.equal(backup):
                tensor.data.copy_(backup)


def _materialize(job: Job, arguments: Structure, tensors: Sequence[Tensor]) -> None:
    """Lazy layers make their weights in their first call, which is not part of any program."""
    modules = job.model.modules() if isinstance(job.model, torch.nn.Module) else ()
    own = {module: [*module.parameters(recurse=False), *module.buffers(recurse=False)] for module in modules}
    lazy = [module for module, held in own.items() if any(map(torch.nn.parameter.is_lazy, held))]
    if not lazy:
        return
    watched = Watched([job.model])
    with leaving_no_trace(watched):
        args, kwargs = unflatten(arguments, iter(first_parts(tensors, job.choices.parts, watched)))
        job.model(*args, **kwargs or {})
    for module in lazy:
        if isinstance(module, torch.nn.modules.batchnorm._NormBase):
            module.reset_running_stats()


def record(
    job: Job, arguments: Structure, tensors: Sequence[Tensor], purpose: Purpose, corrections: Mapping[int, Tensor]
) -> Recording:
    with _disable_current_modes(), plain_kernels():
        _materialize(job, arguments, tensors)
        session = _Session(job, arguments, tensors, corrections)
        try:
            return session.record(purpose)
        except Exception as error:
            if not session.capture.tensors.has_bounded or session.capture.missing:
                raise
            _native.log(f"capturing again with exact sizes, since symbolic ones led to {error!r}")
        session = _Session(job, arguments, tensors, corrections)
        session.capture.bounds_sizes = False
        return session.record(purpose)


class _Session:
    def __init__(
        self, job: Job, arguments: Structure, tensors: Sequence[Tensor], corrections: Mapping[int, Tensor]
    ) -> None:
        self.job = job
        self.arguments = arguments
        self.given = tensors
        self.watched = Watched([job.model, *opaque_parts(arguments)])
        self.replaceable = self.watched.replaceable()
        self.capture = Capture(job.model, job.choices, job.settings, job.seed)
        self.capture.corrections = corrections
        for name, tensor in self.watched.tensors.values():
            if not torch.nn.parameter.is_lazy(tensor):
                self.capture.tensors.declare(tensor, name)
        self.copies = first_parts(tensors, job.choices.parts, self.watched)
        self.positions = [self.capture.tensors.declare(copy, "argument", is_argument=True) for copy in self.copies]

    def record(self, purpose: Purpose) -> Recording:
        capture = self.capture
        try:
            results, structure, gradients = self._run()
        except Exception as error:
            capture.refuse_missing()
            if isinstance(error.__cause__, Error) and not isinstance(error, Error):
                raise refusal(error, f"{error} ({error.__cause__})") from error
            raise
        finally:
            capture.tensors.restore()
            changes = self.watched.undo()
            draws = self.watched.undo_draws()
        capture.refuse_missing()

        kept = self.watched.seen.keys() - self.replaceable
        effects = [(apply, _effect_structure(value, results, kept)) for apply, value in changes + draws]
        if purpose is Purpose.GRADIENTS:
            results += gradients.values()
        elif purpose is Purpose.READS:
            results = [snapshot for snapshot, _ in capture.reads]
        outputs = Outputs(structure, effects, [self._output(result) for result in results])

        containers = self.watched.containers
        followers: list[tuple[int, int]] = []
        if self.job.training and purpose is Purpose.CALL:
            graph, followers = self.job.training.finish(capture, gradients)
            containers = containers + self.job.training.containers()
        else:
            graph = capture.recorder.finish()
        tensors = [external.tensor for external in capture.tensors.externals]
        for position, tensor in zip(self.positions, self.given):
            tensors[position] = tensor
        reads = [elements for _, elements in capture.reads]
        return Recording(graph, tensors, self._roles(followers), containers, outputs, reads, not draws)

    def _run(self) -> tuple[list[Tensor], Structure, dict[Tensor, Tensor]]:
        capture = self.capture
        training = self.job.training
        results: list[Tensor] = []
        with unseen():
            scale = capture.tensors.bind(torch.ones(()), capture.recorder.loss_scale())
        with capture.activated(), Functions(capture), torch.set_grad_enabled(bool(training) or torch.is_grad_enabled()):
            args, kwargs = unflatten(self.arguments, iter(self.copies))
            structure = flatten(self.job.model(*args, **kwargs or {}), results)
            capture.origins.blocks.current = None
            return results, structure, training.gradients(capture, results, scale) if training else {}

    def _output(self, tensor: Tensor) -> list[int]:
        capture = self.capture
        capture.locate("output")
        # The parts of a call are joined row by row, so each must have the same size.
        whole = capture.exact(tensor) if self.job.choices.parts > 1 else tensor
        return capture.recorder.result(capture.slot(whole))

    def _roles(self, followers: list[tuple[int, int]]) -> Roles:
        tensors = self.capture.tensors
        externals = list(enumerate(tensors.externals))
        return Roles(
            arguments=self.positions,
            replaceable=[at for at, each in externals if id(each.tensor) in self.replaceable and not each.is_argument],
            inputs=tensors.inputs,
            parameters=list(tensors.parameters),
            twins=[(at, each.twin) for at, each in externals if each.twin is not None],
            followers=followers,
        )


def _effect_structure(value: Any, tensors: list[Tensor], kept: set[int]) -> Structure:
    """A new value of an attribute. Without tensors of the call in it, it is the same object on every call."""
    count = len(tensors)
    structure = flatten(value, tensors, kept)
    return structure if len(tensors) > count else Same(value)
