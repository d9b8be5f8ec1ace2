"""Makes a call in eager torch, on copies of everything that it changes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _native, _precision
from ._arguments import Arguments, Given
from ._capture import primitives
from ._capture.functions import ATTENTION, Losses
from ._capture.run import DECOMPOSITIONS, Run, plain_kernels, unseen
from ._capture.schemas import functional, schema_of
from ._capture.stable import STABLE
from ._job import Job
from ._loss import loss_among
from ._outputs import effect_path
from ._structure import Flattener
from ._watch import Watch

# A jittered result moves by up to this many units in the last place of its own type.
_JITTER = 4


@dataclass(frozen=True)
class Arithmetic:
    """How a reference run computes."""

    is_f64: bool = False
    # The seed of noise on each op's results, which stands for other ways to round.
    jitter: int | None = None
    # What is added to every element of a gradient, as a share of its largest element.
    nudge: float = 0.0


@dataclass
class Observation:
    """All that a call gives and changes."""

    # The results and new attributes, by their paths.
    values: dict[str, Any] = field(default_factory=dict)
    # The elements of the tensors that were there before it, by their `id`.
    tensors: dict[int, Tensor] = field(default_factory=dict)


class _Eager(Run):
    """Eager torch, except that random ops draw what the device does, and ties are broken as it breaks them."""

    def __init__(self, model: object, watch: Watch, arithmetic: Arithmetic) -> None:
        super().__init__(model, watch)
        self.seed = 0
        # Within attention, the settings that decide the blocks that it draws in.
        self.attention: _native.Settings | None = None
        self._arithmetic = arithmetic
        self._noise = torch.Generator().manual_seed(arithmetic.jitter or 0)
        self._is_drawing = False

    def handle(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is primitives.uniform:
            size, stream, seed = args
            given = self.seed if seed is None else int(seed), stream, size
            return _native.attention_draws(*given, self.attention) if self.attention else _native.uniform(*given)
        if op is primitives.iota:
            return torch.arange(*args)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self._drawn(op, args, kwargs)
        if self._arithmetic.is_f64 and not self._is_drawing:
            args, kwargs = _in_f64(op, args, kwargs)
        result = STABLE.get(op, op)(*args, **kwargs)
        if self._arithmetic.is_f64 and not self._is_drawing and not op.is_view:
            result = tree_map_only(Tensor, _widened, result)
        if self._arithmetic.jitter is not None and not self._is_drawing and _rounds(op):
            for tensor in tree_leaves(result):
                self._shake(tensor)
        return result

    def _drawn(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        was_drawing, self._is_drawing = self._is_drawing, True
        try:
            with self:
                if own := DECOMPOSITIONS.get(op) or DECOMPOSITIONS.get(op.overloadpacket):
                    return own(*args, **kwargs)
                if schema_of(op).writes_self and (plain := functional(op)):
                    return args[0].copy_(plain(*args, **kwargs))
                return decomposition_table.get(op, op.decompose)(*args, **kwargs)
        finally:
            self._is_drawing = was_drawing

    def _shake(self, tensor: Any) -> None:
        if (
            type(tensor) is Tensor
            and tensor.is_floating_point()
            and tensor.layout == torch.strided
            and all(tensor.stride())
        ):
            noise = torch.empty_like(tensor, dtype=torch.float64).uniform_(-1, 1, generator=self._noise)
            shaken = tensor * (1 + noise * _JITTER * torch.finfo(tensor.dtype).eps)
            # A whole number is most likely exact.
            tensor.data.copy_(torch.where(tensor == tensor.round(), tensor, shaken))


class _Functions(Losses):
    def __init__(self, run: _Eager, settings: _native.Settings) -> None:
        super().__init__(run)
        self._eager = run
        self._settings = settings

    def call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name != ATTENTION:
            return func(*args, **kwargs)
        self._eager.attention = self._settings
        try:
            return func(*args, **kwargs)
        finally:
            self._eager.attention = None


_EXACT = set(
    """clone copy_ _to_copy cat stack index index_select gather where masked_fill masked_fill_ relu relu_ abs neg max min
    amax amin maximum minimum clamp clamp_ clamp_min sort topk embedding constant_pad_nd flip roll repeat fill_ full
    full_like new_full scalar_tensor threshold_backward select_backward slice_backward max_pool2d_with_indices
    empty empty_like new_empty empty_strided new_empty_strided _unsafe_view scatter scatter_ index_put index_put_""".split()
)


def _rounds(op: Any) -> bool:
    schema = schema_of(op)
    return not schema.is_view and not schema.reshapes_self and schema.name not in _EXACT


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _in_f64(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def widened_type(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype.is_floating_point else dtype

    schema = schema_of(op)
    if schema.is_view:
        return args, kwargs
    kept = args[: int(schema.writes_self)]
    rest, kwargs = tree_map_only(
        torch.dtype, widened_type, tree_map_only(Tensor, _widened, (args[len(kept) :], kwargs))
    )
    return (*kept, *rest), kwargs


def _copies(tensors: Iterable[Tensor], is_f64: bool) -> list[Tensor]:
    """The copies share memory with each other as the tensors do."""
    storages: dict[tuple[int, torch.dtype], Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), tensor.dtype
        if key not in storages or not key[0]:
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
            storages[key] = whole.to(torch.float64 if is_f64 and whole.is_floating_point() else whole.dtype, copy=True)
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return [copy(tensor) for tensor in tensors]


@contextmanager
def _swapped(tensors: list[Tensor], copies: list[Tensor]) -> Iterator[None]:
    """Inside, each tensor has its copy's memory."""
    saved = [
        (tensor.data, tensor.grad if tensor.is_leaf else None, tensor.grad_fn, tensor.requires_grad)
        for tensor in tensors
    ]
    versions = tuple(tensor for tensor in tensors if not tensor.is_inference())
    with torch.autograd._unsafe_preserve_version_counter(versions):  # type: ignore[attr-defined]
        for tensor, copy in zip(tensors, copies):
            tensor.grad, tensor.data = None, copy
        try:
            yield
        finally:
            for tensor, (data, grad, history, requires_grad) in zip(tensors, saved):
                if history is None and tensor.grad_fn is not None:
                    tensor.detach_()
                tensor.grad, tensor.data = None, data
                if tensor.is_leaf:
                    tensor.requires_grad, tensor.grad = requires_grad, grad


@contextmanager
def _own_state(job: Job) -> Iterator[None]:
    """Inside, the optimiser has dicts of its own for the state."""
    states = job.training.optimizer.state if job.training else {}
    saved = dict(states)
    states.update({weight: dict(state) for weight, state in saved.items()})
    try:
        yield
    finally:
        states.clear()
        states.update(saved)


class Reference:
    def __init__(self, job: Job, given: Given, tensors: list[Tensor], arithmetic: Arithmetic) -> None:
        """`tensors` has all that the device's call uses."""
        self._job = job
        self._choices = job.choices
        self._arithmetic = arithmetic
        self._watch = Watch()
        self._run = _Eager(job.model, self._watch, arithmetic)
        self._weights = job.training.weights() if job.training else []
        own = set(map(id, job.own_tensors))
        self._tensors = {id(tensor): tensor for tensor in tensors if id(tensor) not in own}
        self._arguments = Arguments(job.model, given)
        self._tensors |= {id(tensor): tensor for tensor in self._arguments.tensors}
        self._first_seed = int(job.seed)
        self._observed = Observation()
        self._results: dict[int, dict[str, Any]] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        self._scale = float(job.automatic_scale) if job.choices.automatic_loss_scaling else job.loss_scale or 1.0
        names = job.choices.constant_inputs
        self._whole = {position for name in names for position in self._arguments.positions_named(name)}

    def observe(self) -> Observation:
        tensors = list(self._tensors.values())
        training = self._job.training
        state = training.optimizer.state if training else {}
        before = {(weight, key): value for weight in self._weights for key, value in state.get(weight, {}).items()}
        with plain_kernels(), _swapped(tensors, _copies(tensors, self._arithmetic.is_f64)), _own_state(self._job):
            self._watch.reach(self._job.model)
            for root, path in self._arguments.roots:
                self._watch.reach(root, path)
            try:
                with self._run.activated(), torch.set_grad_enabled(bool(training) or torch.is_grad_enabled()):
                    self._run_parts()
                self._observed.tensors = {key: tensor.detach() for key, tensor in self._tensors.items()}
                for (weight, key), old in before.items():
                    if isinstance(old, Tensor):
                        self._observed.tensors[id(old)] = training.optimizer.state[weight][key].detach()  # type: ignore[union-attr]
                self._note_effects()
            finally:
                self._watch.undo()
        self._observed.values |= self._joined_results()
        return self._observed

    def _run_parts(self) -> None:
        choices = self._choices
        replicas = choices.parts // (choices.device_iterations * choices.gradient_accumulation)
        first_replica = choices.processes.rank * replicas if choices.processes else 0
        meetings = choices.device_iterations if self._job.training else 1
        turns = choices.parts // (replicas * meetings)
        seed = self._first_seed
        for meeting in range(meetings):
            # The first replica comes last, since what it does to buffers holds for all.
            for replica in reversed(range(replicas)):
                number = first_replica + replica
                with self._forgotten(replica > 0):
                    for turn in range(turns):
                        self._run.seed = (_native.replica_seed(seed, number) if number else seed) + turn
                        self._run_part((meeting * turns + turn) * replicas + replica)
            seed += turns + (choices.stochastic_rounding and choices.updates_apart)
            if self._job.training:
                self._update(self._job.training.optimizer)

    @contextmanager
    def _forgotten(self, forgets: bool) -> Iterator[None]:
        if not forgets:
            yield
            return
        given = set(map(id, [*self._arguments.tensors, *self._weights]))
        with unseen():
            saved = [(tensor, tensor.clone()) for key, tensor in self._tensors.items() if key not in given]
            changes = self._watch.changes()
        yield
        with unseen():
            self._watch.undo()
            for change in changes:
                change.redo()
            for tensor, elements in saved:
                tensor.data.copy_(elements)

    def _run_part(self, part: int) -> None:
        run, parts = self._run, self._choices.parts
        tensors = list(self._arguments.tensors)
        for position in (position for position in range(len(tensors)) if parts > 1 and position not in self._whole):
            tensors[position] = tensors[position].unflatten(0, (parts, -1))[part]
        args, kwargs = self._arguments.copies(tensors)
        run.declared_losses, run.torch_losses = [], []
        run.draws.restart()
        with _Functions(run, self._job.settings), self._watch.following():
            result = self._job.model(*args, **kwargs)
        found = Flattener(self._watch.objects, self._arguments.numbers())
        found.flatten(result, "result")
        self._results[part] = _values_of(found)
        if self._job.training:
            loss = loss_among(found.tensors, run, self._weights)
            with self._watch.following():
                loss.backward(
                    torch.full_like(loss, self._scale),
                    retain_graph=any(each.grad_fn for each in self._tensors.values()),
                )
            parts = 1 if self._choices.sums_gradients else self._choices.gradient_accumulation * self._choices.replicas
            for weight in self._weights:
                if weight.grad is None:
                    continue
                share = _at_least_f32(weight.grad) / (self._scale * parts)
                self._gradients[weight] = self._gradients[weight] + share if weight in self._gradients else share
                weight.grad = None

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        gradients, self._gradients = self._gradients, {}
        if self._choices.processes:
            with unseen():
                for gradient in gradients.values():
                    torch.distributed.all_reduce(gradient)
        if self._choices.automatic_loss_scaling and not all(each.isfinite().all() for each in gradients.values()):
            return
        if share := self._arithmetic.nudge:
            with unseen():
                gradients = {weight: _nudged(gradient, share) for weight, gradient in gradients.items()}
        self._watch.reach(self._job.training.hooks())  # type: ignore[union-attr]
        with _precision.in_f32(optimizer), self._watch.following():
            for weight, gradient in gradients.items():
                weight.grad = gradient.to(weight.dtype)
            optimizer.step()
            for weight in gradients:
                weight.grad = None

    def _note_effects(self) -> None:
        found = Flattener(self._watch.objects, self._arguments.numbers())
        for number, change in [*self._arguments.changes(), *((None, change) for change in self._watch.changes())]:
            found.flatten(change.new, effect_path(change, number))
        self._observed.values |= _values_of(found)

    def _joined_results(self) -> dict[str, Any]:
        """The results as the output mode gives them."""
        choices = self._choices
        parts = [self._results[part] for part in sorted(self._results)]
        if len(parts) == 1:
            return parts[0]
        turns = choices.device_iterations * choices.gradient_accumulation
        replicas = len(parts) // turns
        period = {"All": 1, "EveryN": choices.output_period}.get(choices.output_mode, turns)
        kept = [
            part for part in range(len(parts)) if (part // replicas + 1) % period == 0 or part // replicas + 1 == turns
        ]

        def joined(path: str) -> Any:
            if not isinstance(parts[0][path], Tensor):
                return parts[0][path]
            pieces = [parts[part][path] for part in kept]
            if choices.output_mode == "Sum":
                pieces = [
                    torch.stack([each[path] for each in parts[replica::replicas]]).sum(0) for replica in range(replicas)
                ]
            return (
                pieces[0]
                if period == turns and replicas == 1 and choices.output_mode != "EveryN"
                else torch.cat(torch.atleast_1d(pieces))
            )

        return {path: joined(path) for path in parts[0]}


def _nudged(gradient: Tensor, share: float) -> Tensor:
    return (
        gradient
        if gradient.is_sparse or not gradient.numel()
        else gradient + share * gradient.nan_to_num(0, 0, 0).abs().max()
    )


def _at_least_f32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _precision.NARROW else tensor


def _values_of(found: Flattener) -> dict[str, Any]:
    """Copies, since a reversible layer frees its results in the backward pass."""
    with unseen():
        return found.plain | {path: tensor.clone() for path, tensor in zip(found.paths, found.tensors)}
