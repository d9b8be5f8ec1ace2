"""The dispatch mode that sees each ATen op, runs it eagerly for its types, and hands it to the recorder."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

# torch imports this on the first use of some ops, and the import fails inside a mode.
import torch._dynamo
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import refusal
from .._native import Error, Recorder, Settings, Slot
from .._options import Choices
from .._strategies import Blocks
from .bounded import QUERIES, SYMBOLIC, Bounded, eager
from .origins import Origin, Origins
from .schemas import COMPOSITE, Schema, functional, schema_of
from .stable import STABLE
from .tensors import Tensors, is_dense, storage_of
from .traps import Trap

aten = torch.ops.aten

# zellige's own ways to write an op, by the op or by its packet. One may return `NotImplemented`.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


class _Thread(threading.local):
    run: Run | None = None


_thread = _Thread()


class Run(TorchDispatchMode):
    """One eager call of a model, in which random ops draw the device's numbers."""

    def __init__(self, model: object, seed: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.origins = Origins(model)
        self.seed = int(seed)
        self.draws = 0
        self.losses: list[torch.Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise every op pays for hiding from torch's compiler."""
        return False

    @contextmanager
    def activated(self) -> Iterator[None]:
        with within(self), self:
            yield


@contextmanager
def within(run: Run | None) -> Iterator[None]:
    outer = _thread.run
    _thread.run = run
    try:
        yield
    finally:
        _thread.run = outer


def running() -> Run | None:
    """The run that this thread is in."""
    return _thread.run


def active() -> Capture | None:
    run = running()
    return run if isinstance(run, Capture) else None


def current() -> Capture:
    capture = active()
    assert capture, "only a capture decomposes ops"
    return capture


@contextmanager
def unseen() -> Iterator[None]:
    """Runs eager torch on plain tensors, out of the sight of every mode."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


class Capture(Run):
    def __init__(self, model: object, choices: Choices, settings: Settings, seed: torch.Tensor) -> None:
        super().__init__(model, seed)
        self.choices = choices
        self.origins.blocks = Blocks(choices.strategy)
        # Otherwise each size that depends on data is guarded at once.
        self.bounds_sizes = True
        self.recorder = Recorder(settings)
        self.tensors = Tensors(self.recorder, seed)
        # What Python has read, and the values to give it where the device differs from eager torch.
        self.reads: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.corrections: Mapping[int, torch.Tensor] = {}
        self.missing: dict[str, Origin] = {}
        # Storages from `empty` that no op has written yet.
        self.blank: set[int] = set()
        # Storages that a write must not reach. One that does makes the capture start again with exact sizes.
        self.frozen: set[int] = set()
        self._origin = self.origins.current()
        self._open: list[Any] = []
        self.locate("input")

    def locate(self, name: str) -> None:
        """Puts what is recorded from now on down to the op with this name, at the user's current line."""
        if not self._open:
            self._origin = self.origins.current()
            self.recorder.locate(name, *self._origin)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op in QUERIES:
            return QUERIES[op](*args) if isinstance(args[0], Bounded) else op(*args)
        schema = schema_of(op)
        self.locate(schema.name)
        self._open.append(op)
        try:
            with torch._C.DisableTorchFunction():
                is_trapped = self.choices.floating_point_exceptions and len(self._open) == 1 and not schema.is_view
                return (self._trapped if is_trapped else self._dispatch)(op, schema, args, kwargs or {})
        except Exception as error:
            if len(self._open) > 1 or str(self._origin) in str(error):
                raise
            raise refusal(error, f"{schema.name} at {self._origin}: {error}") from error
        finally:
            self._open.pop()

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
            result = self._decomposed(own, schema, args, kwargs)
            if result is not NotImplemented:
                return result
        if schema.is_composite:
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if schema.is_primitive:
            arguments = schema.by_name(args, kwargs)
            compute = partial(STABLE.get(op, op), *eager(args), **eager(kwargs))
            return self.primitive(schema.name, arguments, compute, schema.is_view)
        if schema.writes_self and (plain := functional(op)):
            return self._in_place(op, plain, schema, args, kwargs)
        borrowed = op.impl_aten if op.namespace == "prims" else decomposition_table.get(op)
        if borrowed and op not in self._open[:-1]:
            return self._decomposed(borrowed, schema, args, kwargs)
        return self._unsupported(op, args, kwargs)

    def primitive(self, name: str, arguments: dict[str, Any], compute: Callable[[], Any], is_view: bool = False) -> Any:
        """Records an op that the recorder knows. `compute` gives eager torch's results."""
        with _disable_current_modes():
            converted = [(key, self._argument(value)) for key, value in arguments.items() if value is not None]
            result = compute()
            if is_view and not isinstance(arguments["self"], Bounded) and self._is_old_view(result, arguments):
                return result
            results = list(result) if isinstance(result, tuple) else [result]
            slots = self.recorder.call(name, converted, results)
            if not (self.bounds_sizes or is_view):
                slots = [self.recorder.exact(slot) for slot in slots]
            bound = tuple(map(self.tensors.bind, results, slots))
        return bound if isinstance(result, tuple) else bound[0]

    def _is_old_view(self, view: torch.Tensor, arguments: dict[str, Any]) -> bool:
        has_symbols = any(isinstance(leaf, SYMBOLIC) for leaf in tree_leaves(arguments))
        return not has_symbols and self.tensors.is_known(view)

    def slot(self, tensor: torch.Tensor) -> Slot:
        """The slot of a tensor that is about to be read."""
        plain = eager(tensor)
        if self.blank and is_dense(plain) and storage_of(plain) in self.blank and plain.any():
            raise Error("a tensor was written by something that is not an ATen op, such as a C++ extension")
        return self.tensors.slot(tensor)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.slot(value)
        if isinstance(value, torch.SymInt):
            return value.node.value
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        return eager(value) if isinstance(value, (bool, int, float, str, *SYMBOLIC)) else str(value)

    def _decomposed(self, decomposition: Callable[..., Any], schema: Schema, args: Any, kwargs: Any) -> Any:
        with self:
            result = decomposition(*args, **kwargs)
        if schema.is_view or schema.writes_self or result is NotImplemented:
            return result
        taken = {storage_of(eager(leaf)) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        return tree_map_only(torch.Tensor, lambda tensor: self._fresh(tensor, taken), result)

    def _fresh(self, tensor: torch.Tensor, taken: set[int]) -> torch.Tensor:
        """A result with elements of its own, as the op that was decomposed would give."""
        plain = eager(tensor)
        if storage_of(plain) in taken or not plain.is_contiguous():
            with self:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
        taken.add(storage_of(eager(tensor)))
        return tensor

    def _in_place(self, op: Any, plain: Any, schema: Schema, args: Any, kwargs: Any) -> Any:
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
            results = plain(*args, **kwargs)
        for out, result in zip(outs, tree_leaves(results)):
            if eager(out).shape == eager(result).shape:
                self.copy(out, result)
            else:
                with self:
                    self.rebind(out, result.to(out.dtype))
        return outs[0] if len(outs) == 1 else tuple(outs)

    def rebind(self, target: torch.Tensor, new: torch.Tensor) -> None:
        """Makes a tensor object another tensor, as `set_` does."""
        with _disable_current_modes():
            if isinstance(target, Bounded):
                slot = self.tensors.slot(new)
                target.become(eager(new), slot, self.tensors.sizes(slot))
                return
            if any(external.tensor is target and not external.is_argument for external in self.tensors.externals):
                raise Error("the shape of a tensor that outlives the call cannot be changed in place")
            target.set_(self.exact(new))  # type: ignore[call-overload]

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with _disable_current_modes():
            if storage_of(eager(target)) in self.frozen:
                raise Error("a range of rows with bounds that depend on data is written to")
            slots = self.tensors.slot(target), self.slot(source)
            self.tensors.before_write(slots[0])
            self.blank.discard(storage_of(eager(target)))
            eager(target).copy_(eager(source))
            self.recorder.copy(*slots)

    def exact(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with plain sizes, which are guarded."""
        if not isinstance(tensor, Bounded):
            return tensor
        with unseen():
            return self.tensors.bind(tensor.eager.clone(), self.recorder.exact(tensor.slot))

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the elements, for Python to look at. The device checks that each call has the same."""
        self.locate("read")
        with unseen():
            slot = self.recorder.exact(self.slot(tensor))
            elements = eager(tensor).detach().clone(memory_format=torch.contiguous_format)
            snapshot = self.tensors.bind(elements.clone(), slot)
            elements = self.corrections.get(len(self.reads), elements)
            self.reads.append((snapshot, elements))
            self.recorder.assume(slot, elements)
            return elements.clone()

    def require(self, condition: torch.Tensor, complaint: str) -> None:
        """Refuses a call in which any element of `condition` is false."""
        with unseen():
            if not eager(condition).all():
                raise Error(complaint)
            self.recorder.require(self.tensors.slot(condition))

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        with unseen():
            return self.tensors.bind(tensor, self.recorder.constant(tensor))

    def _unsupported(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Goes on with eager torch's results, so that the refusal can list every op that is missing."""
        asked = next(outer for outer in self._open if outer.namespace != "prims" or outer is op)
        self.missing.setdefault(str(asked), self._origin)
        return self.placeholder(lambda: op(*eager(args), **eager(kwargs)))

    def placeholder(self, compute: Callable[[], Any]) -> Any:
        with unseen(), torch.random.fork_rng(devices=[]):
            return tree_map_only(torch.Tensor, lambda result: self.constant(result.clone()), compute())

    def refuse_missing(self) -> None:
        if self.missing:
            lines = "".join(f"\n  {op} at {origin}" for op, origin in self.missing.items())
            raise Error(f"the model uses ops that zellige does not support:{lines}") from None
