"""The dispatch mode that sees each ATen op, asks torch for the types of its results, and hands it to the recorder."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import refusal
from .._native import BadValue, Corrections, Error, Recorder, Settings, Slot
from .._options import Choices
from .._overlap import Transfer
from .._room import History
from .._strategies import Blocks
from .._watch import Watch
from . import shapes
from .elements import Elements
from .externals import Externals
from .origins import Origin
from .overlap import reads_what_was_written, written_by_elements
from .recorded import QUERIES, SYMBOLIC, Bounded, Recorded, meta_of, outlived, resized_meta
from .run import DECOMPOSITIONS, Run, running, unseen, within
from .schemas import COMPOSITE, Schema, functional, schema_of
from .sizes import Length, Real, symbolic
from .traps import Trap


@dataclass
class Approach:
    """How to record a call. The defaults are the quickest, and each is given up once it has failed."""

    # Otherwise each size that depends on data is guarded at once.
    bounds_sizes: bool = True
    # Otherwise an argument's size is exact, even under `boundSizes`.
    keeps_room: bool = True
    # Otherwise only tensors have room, and an integer among the arguments is a plain one.
    bounds_integers: bool = True
    # Otherwise the host computes what each op requires of its values, and an op that fails does so in the model.
    trusts_values: bool = True
    # Otherwise a dict among the arguments is a plain one, and all of it is guarded.
    spies_on_dicts: bool = True
    corrections: Corrections | None = None
    # The `id` of each object among the arguments that the model also reaches by itself.
    shared_arguments: set[int] = field(default_factory=set)
    # The place of each `for_loop` whose trips differ.
    unrolled_loops: set[str] = field(default_factory=set)
    # Memory that several tensors share.
    unions: list[Tensor] = field(default_factory=list)
    # Otherwise it is only planned, and a custom op that nothing stands in for is left out.
    will_run: bool = True
    # The sizes of earlier calls, to which the recording adds this one's.
    history: History = field(default_factory=History)


def active() -> Capture | None:
    run = running()
    return run if isinstance(run, Capture) else None


def current() -> Capture:
    capture = active()
    assert capture, "only a capture decomposes ops"
    return capture


def _has_room(tensor: Tensor, elements: int) -> bool:
    return tensor.numel() > 0 and tensor.is_contiguous() and elements <= tensor.numel()


class Capture(Run):
    def __init__(
        self, model: object, watch: Watch, choices: Choices, settings: Settings, own: list[Tensor], approach: Approach
    ) -> None:
        super().__init__(model, watch)
        self.choices = choices
        self.approach = approach
        self.origins.blocks = Blocks(choices.strategy)
        self.recorder = Recorder(settings, own, approach.corrections, not approach.trusts_values)
        self.externals = Externals(self.recorder, own, approach.unions)
        self.elements = Elements(self)
        self.missing: dict[str, Origin] = {}
        # The first error that eager torch would not have raised. The model may not catch it and go on.
        self.refusal: Error | None = None
        # Tensors that each call hands to a function on the host, besides its results.
        self.taps: list[tuple[Callable[[Tensor], Any], Tensor]] = []
        # The custom ops that give their example outputs.
        self.left_out: set[str] = set()
        self.overlapped: list[Transfer] = []
        self.met_bad_value = False
        self.has_bounded = False
        self.reads_offsets = False
        self.gave_address = False
        self.suits_its_chip = False
        self.is_over = False
        # What is being recorded stands for each trip of a loop.
        self.is_in_loop = False
        self.loop_to_unroll: str | None = None
        # The owner of the target of each write so far.
        self.written: list[Slot] = []
        # Owners that a write must not reach. One that does makes the capture start again with exact sizes.
        self.frozen: set[Slot] = set()
        self.tensors: weakref.WeakValueDictionary[int, Recorded] = weakref.WeakValueDictionary()
        # The layout of each tensor that owns its elements.
        self.layouts: dict[Slot, Tensor] = {}
        # By `id`, each tensor that was given another shape in place, with its first owner and offset.
        self.reshaped: dict[int, tuple[Recorded, Slot, int]] = {}
        # The former owners of tensors that have grown. In torch their other views go on sharing the new elements.
        self._outgrown: set[Slot] = set()
        self._origin = self.origins.current()
        self._open: list[Any] = []
        self._lock = threading.RLock()
        self.recorder.locate("input", *self._origin)

    @property
    def origin(self) -> Origin:
        """Where the latest op was called."""
        return self._origin

    @property
    def is_in_an_op(self) -> bool:
        return bool(self._open)

    @contextmanager
    def located(self, name: str, op: Any = None) -> Iterator[None]:
        """Puts what is recorded, and any error, down to the op with this name, at the user's current line."""
        with self._lock, self.watch.paused(), torch._C.DisableTorchFunction():
            if not self._open:
                self._origin = self.origins.current()
                self.recorder.locate(self.origins.name_for(name), *self._origin)
            self._open.append(op)
            try:
                yield
            except Exception as error:
                if len(self._open) > 1:
                    raise
                raise self._explained(name, error) from error
            finally:
                self._open.pop()

    def _explained(self, name: str, error: Exception) -> Error:
        message = f"{name} at {self._origin}: {error}"
        if isinstance(error, BadValue):
            self.met_bad_value = True
            self.watch.distrust(f"{name} at {self._origin} failed")
            if name.startswith(("index", "gather", "scatter", "embedding", "select", "take", "nll_loss")):
                return refusal(IndexError(), f"{name} at {self._origin}: an index is out of bounds: {error}")
        elif isinstance(error, Error) or not isinstance(error, (RuntimeError, IndexError, ValueError)):
            self.refusal = self.refusal or refusal(error, message)
        return refusal(error, message)

    def on_this_thread(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self.is_over:
            raise outlived()
        with within(self):
            return self.__torch_dispatch__(op, types, args, kwargs)

    def handle(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in QUERIES:
            return QUERIES[op](*args) if isinstance(args[0], Bounded) else op(*args)
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # A wrapper such as PyG's `EdgeIndex` turns the op into ops on the tensors that it holds.
            return NotImplemented
        schema = schema_of(op)
        with self.located(schema.name, op):
            if len(self._open) == 1:
                self._refuse_overlap(op, schema, args, kwargs)
            is_trapped = self.choices.floating_point_exceptions and len(self._open) == 1 and not schema.is_view
            return (self._trapped if is_trapped else self._dispatch)(op, schema, args, kwargs)

    def _refuse_overlap(self, op: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> None:
        target = written_by_elements(op, schema, args, kwargs)
        if target is None or isinstance(target, Bounded):
            return
        for operand in args:
            if not isinstance(operand, Tensor) or operand is target or isinstance(operand, Bounded):
                continue
            if self.owner(operand) == self.owner(target):
                with unseen():
                    overlaps = reads_what_was_written(meta_of(target), meta_of(operand))
                if overlaps:
                    raise Error(
                        "an operand shares elements with the tensor that is written, so torch's own result depends "
                        "on the order of its loops; clone() the operand first"
                    )

    def _trapped(self, op: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            trap = Trap(schema.name, (args, kwargs))
        result = self._dispatch(op, schema, args, kwargs)
        with self:
            for condition, complaint in trap.conditions(result):
                self.require(condition, complaint)
        return result

    def _dispatch(self, op: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        if schema.outs:
            return self._into_outs(op, schema, args, kwargs)
        if own := DECOMPOSITIONS.get(op) or DECOMPOSITIONS.get(op.overloadpacket):
            result = self._decomposed(op, own, schema, args, kwargs)
            if result is not NotImplemented:
                return result
        if schema.is_composite:
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if schema.is_primitive:
            metas = shapes.results_of(op, args, kwargs)
            return self.primitive(schema.name, schema.by_name(args, kwargs), metas, schema.is_view)
        if schema.writes_self and (plain := functional(op)):
            return self._in_place(plain, schema, args, kwargs)
        borrowed = op.impl_aten if op.namespace == "prims" else decomposition_table.get(op)
        if borrowed and op not in self._open[:-1]:
            return self._decomposed(op, borrowed, schema, args, kwargs)
        asked = next(outer for outer in self._open if outer and (outer.namespace != "prims" or outer is op))
        return self.unsupported(str(asked), op, args, kwargs)

    def primitive(self, name: str, arguments: dict[str, Any], metas: Any, is_view: bool = False) -> Any:
        """Records an op that the recorder knows, given meta tensors like its results."""
        converted = [(key, self._argument(value)) for key, value in arguments.items() if value is not None]
        results = [metas] if isinstance(metas, Tensor) else list(metas)
        slots = self.recorder.call(name, converted, results)
        if not (self.approach.bounds_sizes or is_view):
            slots = [self.recorder.exact(slot) for slot in slots]
        tensors = tuple(map(self.tensor, slots, results))
        return tensors[0] if isinstance(metas, Tensor) else tensors

    def tensor(self, slot: Slot, like: Tensor) -> Recorded:
        """What the model sees of a slot. `like` is a meta tensor with its type and layout."""
        tensor = self.stand_in(slot, like, self.recorder.shape(slot))
        self.tensors[id(tensor)] = tensor
        self.layouts.setdefault(slot, tensor._meta)
        return tensor

    def stand_in(self, slot: Slot | int, like: Tensor, lengths: list[Length]) -> Recorded:
        """A tensor of these sizes, for a slot or for the position of an argument."""
        shape = [length if isinstance(length, int) else max(self.recorder.guess(length), 0) for length in lengths]
        with torch._C._DisableTorchDispatch():
            meta = like if list(like.shape) == shape else resized_meta(like, shape)
            if shape == lengths:
                return Recorded(self, slot, meta)
            self.has_bounded = True
            return Bounded(self, slot, meta, [symbolic(self, length) for length in lengths])

    def tensor_like(self, slot: Slot, weight: Tensor) -> Recorded:
        """A slot that has a weight's shape, and may have a wider type."""
        with unseen():
            return self.tensor(slot, torch.empty(weight.shape, dtype=self.recorder.dtype(slot), device="meta"))

    def slot(self, tensor: Tensor) -> Slot:
        """The slot of a tensor that is about to be read."""
        if not isinstance(tensor, Recorded):
            path, _ = self.watch.tensors.get(id(tensor), (None, None))
            with unseen():
                slot = self.externals.slot(self.externals.declare(tensor, path))
        elif tensor._capture is not self:
            raise outlived()
        elif isinstance(tensor._slot, int):
            with unseen():
                slot = tensor._slot = self.externals.slot(tensor._slot)
            self.layouts.setdefault(slot, tensor._meta)
        else:
            slot = tensor._slot
        if self._outgrown and self.recorder.owner(slot) in self._outgrown:
            raise Error("a view of a tensor is used after that tensor has grown, by resize_ or out=")
        self.elements.before_read(slot)
        return slot

    def adopt(self, seed: Tensor) -> None:
        self.externals.declare(seed, "a generator's seed")

    def owner(self, tensor: Tensor) -> Slot:
        return self.recorder.owner(self.slot(tensor))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.slot(value)
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.SymInt):
            return value.node.value
        if isinstance(value, torch.SymFloat) and isinstance(value.node, Real):
            with self:
                return self.slot(value.node.as_tensor())
        if isinstance(value, SYMBOLIC):
            return value.node.exact()
        return value if isinstance(value, (bool, int, float, str)) else str(value)

    def _decomposed(self, op: Any, decomposition: Callable[..., Any], schema: Schema, args: Any, kwargs: Any) -> Any:
        with self:
            result = decomposition(*args, **kwargs)
        if schema.is_view or schema.writes_self or result is NotImplemented:
            return result
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        taken = {self.owner(operand) for operand in operands}
        layouts = iter(shapes.layouts_of(op, args, kwargs, operands))
        return tree_map_only(Tensor, lambda tensor: self._fresh(tensor, taken, next(layouts, None)), result)

    def _fresh(self, tensor: Tensor, taken: set[Slot], layout: Tensor | None) -> Tensor:
        """A result with elements of its own, laid out as the op that was decomposed would lay it out."""
        with unseen():
            meta = meta_of(tensor)
            if layout is None or (layout.shape, layout.dtype) != (meta.shape, meta.dtype):
                layout = meta if meta.is_contiguous() else meta.contiguous()
        if self.owner(tensor) in taken or layout.stride() != meta.stride():
            tensor = self.primitive("clone", {"self": tensor}, layout)
        taken.add(self.owner(tensor))
        return tensor

    def _in_place(self, plain: Any, schema: Schema, args: Any, kwargs: Any) -> Any:
        target = args[0]
        with self:
            result = plain(*args, **kwargs)
        if schema.reshapes_self:
            self.rebind(target, result)
        elif not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
        else:
            self.copy(target, result)
        return target

    def _into_outs(self, op: Any, schema: Schema, args: Any, kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in schema.outs]
        plain = functional(op)
        if plain is not op.overloadpacket and "dtype" in schema_of(plain).parameters:
            kwargs["dtype"] = kwargs.get("dtype") or outs[0].dtype
        with self:
            for out, result in zip(outs, tree_leaves(plain(*args, **kwargs))):
                if out.shape == result.shape:
                    self.copy(out, result)
                elif _has_room(out, result.numel()):
                    self.resize(out, result.shape)
                    self.copy(out, result)
                else:
                    self._outgrow(out, result.to(out.dtype))
        return outs[0] if len(outs) == 1 else tuple(outs)

    def resize(self, target: Tensor, shape: Sequence[int]) -> None:
        """torch's `resize_`, which keeps the tensor's memory."""
        elements = math.prod(shape)
        kept = target.flatten()[:elements]
        if _has_room(target, elements):
            self.rebind(target, kept.view(shape))
        else:
            self._outgrow(target, torch.cat([kept, target.new_zeros(elements - len(kept))]).view(shape))

    def _outgrow(self, target: Tensor, new: Tensor) -> None:
        owner = self.owner(target)
        is_shared = owner not in self.layouts or self.layouts[owner].numel() > 0
        if is_shared and self.externals.owning(owner) is not None:
            raise Error("an argument or a weight cannot be resized, or given other memory")
        self.rebind(target, new)
        if is_shared:
            self._outgrown.add(owner)

    def rebind(self, target: Tensor, new: Tensor) -> None:
        """Makes a tensor object another tensor, as `set_` does."""
        if not isinstance(target, Recorded) or id(target) in self.watch.objects:
            raise Error("the shape of a tensor that outlives the call cannot be changed in place")
        new = new if isinstance(target, Bounded) else self.exact(new)
        with unseen():
            self.reshaped.setdefault(id(target), (target, self.owner(target), int(target._meta.storage_offset())))
            twin = self.tensor(self.slot(new), meta_of(new))
            if isinstance(target, Bounded):
                target._sizes = [symbolic(self, length) for length in self.recorder.shape(self.slot(twin))]
            else:
                torch._C.TensorBase.data.__set__(target, twin)  # type: ignore[attr-defined]
        target._slot, target._meta = twin._slot, twin._meta

    def copy(self, target: Tensor, source: Tensor) -> None:
        slot = self.slot(target)
        if self.recorder.owner(slot) in self.frozen:
            raise Error("a range of rows with bounds that depend on data is written to")
        shapes.check_copy(target, source)
        self.recorder.copy(slot, self.slot(source))
        self.written.append(self.recorder.owner(slot))
        self.elements.after_write(slot)

    def exact(self, tensor: Tensor) -> Tensor:
        """The tensor with plain sizes, which are guarded."""
        return (
            self.tensor(self.recorder.exact(self.slot(tensor)), tensor._meta) if isinstance(tensor, Bounded) else tensor
        )

    def require(self, condition: Tensor, complaint: str) -> None:
        """Refuses a call in which any element of `condition` is false."""
        with self.located("require"):
            try:
                self.recorder.require(self.slot(condition))
            except BadValue:
                raise BadValue(complaint) from None

    def constant(self, tensor: Tensor) -> Tensor:
        with unseen():
            return self.tensor(self.recorder.constant(tensor), meta_of(tensor))

    def unsupported(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Goes on with zeros, so that the refusal can list every op that is missing."""
        self.missing.setdefault(name, self.origins.current())
        metas = shapes.results_of(op, args, kwargs)
        with self:
            return tree_map_only(Tensor, lambda meta: torch.zeros(meta.shape, dtype=meta.dtype), metas)

    def refuse_what_was_not_followed(self) -> None:
        if self.missing:
            lines = "".join(f"\n  {op} at {origin}" for op, origin in self.missing.items())
            raise Error(f"the model uses ops that zellige does not support:{lines}") from None
        if self.refusal:
            raise self.refusal
