"""Records one call of a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from . import _anchors, _decompositions, _habits, _lazy, _native, _overlap  # noqa: F401
from ._arguments import Arguments, Given, Pattern, first_part
from ._capture.elements import is_unread_memory
from ._capture.externals import overlapping
from ._capture.functions import Functions
from ._capture.recorded import Recorded, meta_of
from ._capture.recording import Approach, Capture
from ._capture.run import plain_kernels, unseen
from ._capture.sizes import Count as SymbolicCount
from ._capture.sizes import GivenInteger, Length
from ._compatibility import CompileHooks
from ._errors import refusal
from ._job import Job
from ._loss import leaves, loss_among
from ._native import Error
from ._outputs import Collector, Effect
from ._program import Assumptions, Recording, Roles
from ._room import Count, Extent, Room
from ._structure import Flattener, Same
from ._training import NewState, Training, Update
from ._watch import Change, Guard, Watch
from ._watch.places import Opaque

# A constant that a cache has kept is given its elements, unless it has more than this.
_LARGEST_KEPT_CONSTANT = 1 << 26


def record(job: Job, given: Given, approach: Approach) -> Recording:
    """It changes nothing, but that lazy layers make their weights. It may change `approach`."""
    with plain_kernels(), _between_hooks():
        while True:
            session = _Session(job, given, approach)
            try:
                recording = session.record()
            except Exception as error:
                if session.capture.missing or not session.reconsiders(error):
                    raise
            else:
                if not session.reconsiders(None):
                    return recording


@contextmanager
def _between_hooks() -> Iterator[None]:
    for hook in CompileHooks.before.values():
        hook()
    try:
        yield
    finally:
        for hook in CompileHooks.after.values():
            hook()


class _Joined(torch.autograd.Function):
    """Gives a recorded tensor the history of the argument that it stands for."""

    @staticmethod
    def forward(context: Any, _argument: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0], None


class _Session:
    def __init__(self, job: Job, given: Given, approach: Approach) -> None:
        self._job = job
        self._approach = approach
        self._weights = job.training.weights() if job.training else []
        self._watch = Watch()
        self._settings = job.settings
        self.capture = Capture(job.model, self._watch, job.choices, self._settings, job.own_tensors, approach)
        self._functions = Functions(self.capture)
        shared = approach.shared_arguments | set(map(id, self._weights)) if job.choices.parts == 1 else set()
        self._arguments = Arguments(job.model, given, shared)
        self._constants = self._constant_positions()
        # For each of the arguments' tensors that is not a constant, its position among the externals.
        self._positions: dict[int, int] = {}
        self._update = Update(job.training, self.capture) if job.training else None
        self._counts = self._changing_sizes()
        self._count_of = {extent: at for at, count in enumerate(self._counts) for extent in count.extents}

    def _changing_sizes(self) -> list[Count]:
        approach, arguments, choices = self._approach, self._arguments, self._job.choices
        extents = arguments.extents()
        approach.history.note(extents)
        if not (choices.bound_sizes and approach.keeps_room) or approach.unions:
            return []
        exact = {
            path
            for position, (path, tensor) in enumerate(zip(arguments.paths, arguments.tensors))
            if position in self._constants or tensor.requires_grad and self._trains_what_made(tensor)
        }
        free = {
            extent: size
            for extent, size in extents.items()
            if extent.path not in exact and (extent.axis is not None or approach.bounds_integers)
        }
        return approach.history.counts(free, choices.parts)

    def _counts_along(self, position: int) -> list[int | None]:
        """The count that each axis of one of the arguments' tensors is, if it has room."""
        path, tensor = self._arguments.paths[position], self._arguments.tensors[position]
        return [self._count_of.get(Extent(path, axis)) for axis in range(tensor.dim())]

    def _constant_positions(self) -> set[int]:
        names = self._job.choices.constant_inputs
        found = {name: self._arguments.positions_named(name) for name in names}
        for name in (name for name in names if not found[name] and not self._arguments.may_lack(name)):
            raise Error(f"constantInput names {name!r}, which is not among {self._arguments.paths}")
        return {position for positions in found.values() for position in positions}

    def reconsiders(self, error: Exception | None) -> bool:
        """Changes the approach if this recording has shown it to be wrong."""
        approach, watch = self._approach, self._watch
        originals = (id(value) for value in self._arguments.objects if not isinstance(value, (tuple, frozenset)))
        shared = {key for key in originals if key in watch.objects} - approach.shared_arguments
        # Whether symbolic sizes may be to blame.
        is_ours = error and (self.capture.refusal or not self.capture.met_bad_value)
        if self.capture.loop_to_unroll:
            approach.unrolled_loops.add(self.capture.loop_to_unroll)
        elif self.capture.met_bad_value and approach.trusts_values:
            approach.trusts_values = False
        elif shared and self._job.choices.parts == 1:
            approach.shared_arguments |= shared
        elif (watch.asks_for_types or watch.doubt or error) and self._arguments.has_spies_for_dicts:
            approach.spies_on_dicts = False
        elif (watch.asks_for_types or is_ours) and any(extent.axis is None for extent in self._count_of):
            approach.bounds_integers = False
        elif is_ours and self._counts:
            _native.log(f"recording again without room, since that led to {error!r}")
            approach.keeps_room = False
        elif is_ours and self.capture.has_bounded:
            _native.log(f"recording again with exact sizes, since symbolic ones led to {error!r}")
            approach.bounds_sizes = False
        else:
            return False
        return True

    def record(self) -> Recording:
        capture = self.capture
        try:
            with self._leaving_no_trace():
                collector = self._run()
                self._keep_constants()
        except Exception as error:  # noqa: BLE001
            capture.refuse_what_was_not_followed()
            raise _as_refusal(error, capture) from error.__cause__
        capture.refuse_what_was_not_followed()
        graph = capture.recorder.finish()
        if capture.draws.final_state is not None:
            collector.outputs.effects.append(Effect(_set_rng_state, Same(None), None, Same(capture.draws.final_state)))
        externals = capture.externals
        roles = Roles(externals.inputs, list(externals.parameters), collector.carried, collector.outputs.uses_given)
        assumptions = self._assumptions(collector)
        training = self._job.training
        new_state = self._update.new_state if self._update else NewState()
        guards: Any = training.guards if training else list
        recording = Recording(
            graph,
            self._settings,
            roles,
            assumptions,
            guards,
            collector.outputs,
            new_state,
            self._watch.doubt,
            capture.left_out,
            _overlap.overlapping(capture.overlapped, self._job.choices, self._settings),
            capture.elements.host_work(),
        )
        recording.suits_its_chip = capture.suits_its_chip
        return recording

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        capture = self.capture
        with _lazy.initialising(capture):
            try:
                yield
            finally:
                capture.is_over = True
                if self._update:
                    self._update.new_state.withdraw()
                capture.externals.restore()
                self._watch.undo()

    @contextmanager
    def _following(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(bool(self._job.training) or torch.is_grad_enabled()))
            stack.enter_context(self._functions)
            stack.enter_context(self._watch.following())
            yield

    def _run(self) -> Collector:
        capture, arguments, watch = self.capture, self._arguments, self._watch
        watch.reach(self._job.model)
        for root, path in arguments.roots:
            watch.reach(root, path)
        for weight in self._weights:
            if not torch.nn.parameter.is_lazy(weight):
                capture.externals.declare(weight, watch.tensors.get(id(weight), ["a weight"])[0])
                weight.grad = None
        with capture.activated():
            sizes = self._count_sizes()
            tensors = [self._stand_in(position, sizes) for position in range(len(arguments.tensors))]
            integers = {
                extent.path: GivenInteger(SymbolicCount(capture, sizes[count]))  # type: ignore[no-untyped-call]
                for extent, count in self._count_of.items()
                if extent.axis is None
            }
            with self._functions:
                args, kwargs = arguments.copies(tensors, self._approach.spies_on_dicts, integers)
            with self._following():
                result = self._job.model(*args, **kwargs)
            capture.origins.blocks.current = None
            with self._functions, watch.paused():
                capture.elements.bring_all_in()
                collector = Collector(capture, arguments, result)
            if self._job.training:
                self._train(self._job.training, collector)
            else:
                self._tap(collector, {})
                self._collect_effects(collector)
        return collector

    def _count_sizes(self) -> list[_native.Size]:
        if not self._counts:
            return []
        _, actual, rooms = map(list, zip(*self._counts))
        with self.capture.located("input"), unseen():
            return self.capture.externals.counts(actual, rooms, self._job.choices.parts)

    def _stand_in(self, position: int, sizes: list[_native.Size]) -> Tensor:
        capture = self.capture
        tensor, name = self._arguments.tensors[position], self._arguments.paths[position]
        with capture.located("input"), unseen():
            if position in self._constants:
                return capture.constant(tensor)
            part = first_part(tensor, name, self._job.choices.parts)
            self._positions[position] = capture.externals.declare(tensor, name, part)
            counts = self._counts_along(position)
            lengths: list[Length] = [size if at is None else sizes[at] for size, at in zip(part.shape, counts)]
            if any(count is not None for count in counts):
                capture.externals.all[self._positions[position]].lengths = lengths
            make = functools.partial(capture.stand_in, self._positions[position], meta_of(part), lengths)
        if not tensor.requires_grad:
            return make()
        with torch.enable_grad():
            if self._trains_what_made(tensor):
                self._watch.distrust(f"{name} was computed from a weight that is trained")
                if self._job.choices.all_parts > 1:
                    raise Error(f"{name} was computed from a weight that is trained, so it cannot be cut into parts")
                return _Joined.apply(tensor, make)  # type: ignore[no-any-return, no-untyped-call]
            return make().requires_grad_()

    def _trains_what_made(self, tensor: Tensor) -> bool:
        return _is_made_from_any(set(map(id, self._weights)), tensor)

    def _train(self, training: Training, collector: Collector) -> None:
        capture = self.capture
        update: Any = self._update
        self._functions.is_in_forward = False
        gradients = self._gradients(collector.results)
        self._tap(collector, gradients)
        is_apart = self._job.choices.updates_apart
        if is_apart:
            self._collect_effects(collector)
        with capture.located("gradients"):
            # Lookups are added up over parts and replicas as gradients are.
            summed = [*gradients.values(), *update.lookups.values()]
            slots = capture.recorder.begin_update([capture.slot(each) for each in summed])
            if is_apart:
                capture.externals.slots.clear()
            totals = [
                capture.tensor_like(slot, like) for slot, like in zip(slots, [*gradients, *update.lookups.values()])
            ]
            update.lookups = dict(zip(update.lookups, totals[len(gradients) :]))
            gradients = dict(zip(gradients, totals))
        if training.runs_users_code():
            self._step_in_python(training, gradients)
        else:
            update.apply(gradients)
        update.new_state.withdraw()
        if not is_apart:
            _anchors.tap_after_update(self._job, capture)
            collector.add_taps()
            self._collect_effects(collector)
        elif changed := self._watch.changes():
            raise Error(
                f"the optimiser's step changes {changed[0].name}, which it cannot with accumulation or replicas"
            )

    def _tap(self, collector: Collector, gradients: dict[Tensor, Tensor]) -> None:
        _anchors.tap_before_update(self._job, self.capture, gradients)
        collector.add_taps()

    def _gradients(self, results: list[Tensor]) -> dict[Tensor, Tensor]:
        """Runs autograd. A weight that the loss does not depend on is left out, as torch's optimisers leave it."""
        capture = self.capture
        with capture.located("loss"), unseen():
            loss = loss_among(results, capture, self._weights)
            real = [leaf for leaf in leaves(loss) if not isinstance(leaf, Recorded)]
            for leaf in real:
                capture.externals.declare(leaf, self._watch.tensors.get(id(leaf), [None])[0])
                if leaf._post_accumulate_grad_hooks and self._job.choices.updates_apart:
                    raise Error("a post-accumulate hook cannot run with gradient accumulation or replicas")
            for external in capture.externals.all:
                if not external.is_argument and external.tensor.is_leaf:
                    external.tensor.grad = None
            keeps_graph = any(external.has_history for external in capture.externals.all)
            scale = capture.tensor(capture.recorder.loss_scale(), torch.empty((), dtype=torch.float32, device="meta"))
        self._update.note_lookups(loss)  # type: ignore[union-attr]
        seed = scale.to(loss.dtype).expand(loss.shape)
        # `autograd.backward` would leave the function mode, which must see what custom backward functions read.
        with self._following():
            torch.autograd.graph._engine_run_backward(
                (loss,), (seed,), keeps_graph, False, (), True, accumulate_grad=True
            )
        gradients = {weight: weight.grad for weight in self._weights if weight.grad is not None}
        if not gradients:
            raise Error("the loss has no gradient for any of the optimiser's weights")
        return gradients

    def _step_in_python(self, training: Training, gradients: dict[Tensor, Tensor]) -> None:
        update: Any = self._update
        for weight, gradient in gradients.items():
            weight.grad = gradient.to(weight.dtype)
        with update.in_place_of_the_rule():
            for root in [training.optimizer, *training.hooks()]:
                self._watch.reach(root, "optimizer")
            self._watch.learn(["step"])
            with self._following():
                training.optimizer.step()
            self._watch.accept_key(training.optimizer, "_init_group")

    def _collect_effects(self, collector: Collector) -> None:
        with self._functions, self._watch.paused():
            changes = [change for change in self._watch.changes() if not self._is_dropped(change)]
            with unseen():
                changes += self.capture.externals.changes(with_gradients=not self._job.training)
            collector.add([*self._arguments.changes(), *((None, change) for change in changes)])
        self._watch.spare(changes)
        self._watch.undo()

    def _is_dropped(self, change: Change) -> bool:
        """PopTorch runs `forward` once, so its programs never see what that does to the Python state that it reads."""
        if not _habits.follows_poptorch or not self._watch.was_read(change) or isinstance(change.place, Opaque):
            return False
        found = Flattener(self._watch.objects)
        with suppress(Error):
            found.flatten(change.new, change.name)
        if not found.tensors:
            _native.log(f"the model's change to {change.name} is not kept, since PopTorch would only make it once")
        return not found.tensors

    def _keep_constants(self) -> None:
        """Makes real the tensors that something still holds and that are the same in every call, as caches do."""
        capture = self.capture
        for tensor in list(capture.tensors.values()) if self._watch.has_caches else ():
            if not self._job.choices.updates_apart and capture.recorder.is_constant(capture.slot(tensor)):
                elements = capture.recorder.peek(capture.slot(tensor), _LARGEST_KEPT_CONSTANT)
                if elements is not None and not tensor.requires_grad:
                    tensor.become(elements)

    def _assumptions(self, collector: Collector) -> Assumptions:
        watch, externals = self._watch, self.capture.externals
        for path, tensor in watch.tensors.values():
            if tensor.layout == torch.strided and tensor.is_cpu and not torch.nn.parameter.is_lazy(tensor):
                externals.declare(tensor, path)
        known = [(position, each) for position, each in enumerate(externals.all) if not each.is_argument]
        for _, external in known:
            external.name = watch.tensors.get(id(external.tensor), [external.name])[0]
            if external.name is None:
                watch.distrust("the model uses a tensor that it got in a way that cannot be followed")
        if self._approach.unions and any(externals.in_union(externals.all[at].part) for at in self._positions.values()):
            watch.distrust("an argument shares memory with a tensor that the call changes")
        pinned = collector.pinned | set(map(id, self._weights))
        pinned |= {id(tensor) for group in overlapping(each.tensor for _, each in known) for tensor in group}
        replaceable = [
            position
            for position, each in known
            if type(each.tensor) is Tensor and watch.references[id(each.tensor)] == 1 and id(each.tensor) not in pinned
        ]
        in_unions = [each.tensor for _, each in known if externals.in_union(each.tensor)]
        read: list[int] = []

        def of_tensor(position: int, name: str) -> Pattern:
            tensor = self._arguments.tensors[position]
            if position in self._constants:
                return Pattern("constant", name, detail=tensor)
            read.append(self._positions[position])
            pattern = Pattern("tensor", name, detail=self._positions[position])
            return (
                _without_history(pattern, self._weights)
                if tensor.requires_grad and self._weights and not watch.doubt
                else pattern
            )

        pattern = self._arguments.pattern(watch, of_tensor, self._count_of)
        unread = set(self._positions.values()) - set(read)
        if not unread.isdisjoint(externals.slots.keys() | externals.inputs):
            watch.distrust("the model uses a field of an argument in a way that cannot be followed")
        return Assumptions(
            tensors=[each.tensor for each in externals.all],
            names=[each.name or "a tensor" for each in externals.all],
            arguments=read,
            replaceable=replaceable,
            twins=[(at, each.twin) for at, each in enumerate(externals.all) if each.twin is not None],
            followers=self._update.followers if self._update else [],
            reads_offsets=self.capture.reads_offsets,
            pattern=pattern,
            objects=len(self._arguments.objects),
            reached=[] if self._job.choices.parts > 1 else [*watch.mutable_objects(), *self._weights],
            guards=[*watch.guards(), *map(_staying_in_place, in_unions)],
            room=self._room(read),
        )

    def _room(self, read: list[int]) -> Room | None:
        if not self._counts:
            return None
        externals, recorder = self.capture.externals, self.capture.recorder
        with_room = {
            at: position for position, at in self._positions.items() if at in read and externals.all[at].lengths
        }
        for at in (at for at in with_room if at in externals.slots and recorder.is_written(externals.slots[at])):
            if not externals.all[at].tensor.is_contiguous():
                raise Error(f"{externals.all[at].name} is not contiguous, and may be written to through a copy")
        names = [str(count.extents[0]) for count in self._counts]
        rules = recorder.count_rules()
        for count in rules.pinned:
            _native.log(f"the program serves one size of {names[count]}, since the model needs its value")
        axes = [(at, self._counts_along(position)) for at, position in with_room.items()]
        return Room([count.actual for count in self._counts], names, axes, self._job.choices.parts, rules)


def _is_made_from_any(weights: set[int], tensor: Tensor) -> bool:
    return not weights.isdisjoint(map(id, leaves(tensor)))


def _without_history(pattern: Pattern, weights: list[Tensor]) -> Pattern:
    is_made_from_weights = functools.partial(_is_made_from_any, set(map(id, weights)))
    name = f"the history of {pattern.name}"
    pair = Pattern("sequence", name, parts=[Pattern("same", name, detail=False), pattern])
    return Pattern("through", name, detail=lambda tensor: (is_made_from_weights(tensor), tensor), parts=[pair])


def _staying_in_place(tensor: Tensor) -> Guard:
    address = tensor.data_ptr()
    return Guard("test", "memory that tensors share", lambda: tensor.data_ptr() == address)


def _set_rng_state(_owner: None, _key: None, state: Tensor) -> None:
    torch.set_rng_state(state)


def _as_refusal(error: Exception, capture: Capture) -> Exception:
    if isinstance(error, Error):
        return error
    if isinstance(error.__cause__, Error):
        return refusal(error, f"{error} ({error.__cause__})")
    if is_unread_memory(error) or isinstance(error, TypeError) and capture.gave_address:
        return Error("the model reaches a tensor's memory without an op, as a C++ extension, DLPack or TorchScript can")
    return error
