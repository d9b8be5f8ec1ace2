"""Finds the Python state that a model can read, and what a call does to it."""

from __future__ import annotations

import argparse
import dis
import functools
import operator
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._capture.origins import is_library
from ._capture.tensors import is_dense, storage_of
from ._structure import Array, is_array, is_graph, is_store

_ABSENT = object()


class Effect(NamedTuple):
    """A change that a call makes to a Python object."""

    apply: Callable[[Any], object]
    value: Any


@functools.cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code uses, and all the names that it does."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    used = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    return (
        frozenset(used).union(*(names for names, _ in inner)),
        frozenset(code.co_names).union(*(names for _, names in inner)),
    )


def _is_users(thing: Any) -> bool:
    module = thing.__module__ or ""
    return not is_library(module) and module.partition(".")[0] not in sys.stdlib_module_names - {"__main__"}


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """How to get and set the state of the random numbers that are not torch's."""
    numpy = sys.modules.get("numpy.random")
    return [(random.getstate, random.setstate), *([(numpy.get_state, numpy.set_state)] if numpy else [])]


def _comparable(state: Any) -> Any:
    return [part.tobytes() if is_array(part) else part for part in state]


class Watched:
    """Everything that is reachable from some roots: attributes, containers, closures and the globals in use."""

    def __init__(self, roots: Iterable[object]) -> None:
        # For the native watch: dicts, lists, cells, pairs of a dict and a key, and functions that test an object.
        self.containers: list[Any] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.seen: dict[int, object] = {}
        self._references: Counter[int] = Counter()
        self._pinned: set[int] = set()
        for root in roots:
            self._visit(root, "", is_pinned=True)
        self._before = [_contents(container) for container in self.containers]
        self._random_states = [get() for get, _ in _generators()]

    def replaceable(self) -> set[int]:
        """The `id` of each tensor that another may take the place of, with no effect on any other."""
        storages = Counter(storage_of(tensor) for _, tensor in self.tensors.values() if is_dense(tensor))
        return {
            key
            for key, (_, tensor) in self.tensors.items()
            if type(tensor) is Tensor and self._references[key] == 1 and key not in self._pinned
            if is_dense(tensor) and storages[storage_of(tensor)] == 1
        }

    def _visit(self, value: Any, path: str, is_pinned: bool = False) -> None:
        if value is None or isinstance(value, (int, float, str, type, ModuleType)):
            return
        if isinstance(value, Tensor):
            self._references[id(value)] += 1
            self._pinned.update([id(value)] * is_pinned)
            self.tensors.setdefault(id(value), (path or f"tensor {len(self.tensors)}", value))
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, (dict, list)):
            self.containers.append(value)
        for name, part in self._parts(value):
            is_plumbing = name in ("", "_modules", "_parameters", "_buffers")
            self._visit(part, path if is_plumbing else f"{path}.{name}".lstrip("."), isinstance(value, tuple))

    def _parts(self, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(value, dict):
            yield from list(value.items())
        elif isinstance(value, (list, tuple)):
            yield from enumerate(value)
        elif isinstance(value, Tensor):
            if value.requires_grad:
                yield from self._hooks(value)
        elif isinstance(value, set):
            if value:
                self.containers.append(functools.partial(operator.eq, value, set(value)))
        elif is_array(value):
            self.containers.append(functools.partial(Array(value).matches, value))
        elif isinstance(value, FunctionType):
            yield from self._variables(value)
        elif isinstance(value, MethodType):
            yield from [("", value.__self__), ("", value.__func__)]
        elif isinstance(value, functools.partial):
            yield from [("", value.func), ("", value.args), ("", value.keywords)]
        elif _has_state(value):
            yield "", vars(value)
            yield from self._members(type(value))
            if isinstance(value, torch.jit.ScriptModule):
                yield "", tuple(value.state_dict(keep_vars=True).values())

    def _hooks(self, tensor: Tensor) -> Iterator[tuple[str, Any]]:
        """torch makes the dict when the first hook is registered, so a later one could not be seen without it."""
        if tensor.is_leaf and tensor._backward_hooks is None and not torch.nn.parameter.is_lazy(tensor):
            tensor.register_hook(lambda _: None).remove()
        yield "", tensor._backward_hooks

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield "", getattr(function, "__wrapped__", None)
        if not _is_users(function):
            return
        yield "", function.__defaults__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if _contents(cell) is not _ABSENT and id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                self.containers.append(cell)
                yield name, cell.cell_contents
        for name in sorted(_names(function.__code__)[0] & function.__globals__.keys()):
            if not isinstance(function.__globals__[name], (type, ModuleType)):
                self.containers.append((function.__globals__, name))
                yield name, function.__globals__[name]

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        """What a call can reach of a user's class."""
        if id(kind) in self.seen:
            return
        self.seen[id(kind)] = kind
        members = [vars(base) for base in kind.__mro__ if _is_users(base)]
        pending = ["forward", "__call__", "message", "aggregate", "update", "edge_update"]
        for name in pending:
            for owner in (owner for owner in members if name in owner):
                member = owner[name]
                if isinstance(member, FunctionType):
                    pending += sorted(_names(member.__code__)[1].difference(pending))
                elif not hasattr(member, "__get__"):
                    self.containers.append(lambda owner=owner, name=name, member=member: owner.get(name) is member)
                yield name, member

    def undo(self) -> list[Effect]:
        """Puts every container back as it was, and returns what had changed."""
        effects: list[Effect] = []
        for container, before in zip(self.containers, self._before):
            after = _contents(container)
            if changes := list(_differences(container, before, after)):
                effects += changes
                for apply, value in _differences(container, after, before):
                    apply(value)
        return effects

    def undo_draws(self) -> list[Effect]:
        """As `undo`, for Python's and NumPy's random numbers."""
        effects = []
        for (get, put), before in zip(_generators(), self._random_states):
            if _comparable(after := get()) != _comparable(before):
                effects.append(Effect(lambda _, put=put, after=after: put(after), None))  # type: ignore[misc]
                put(before)
        return effects


def _has_state(value: object) -> bool:
    if isinstance(value, (torch.nn.Module, SimpleNamespace, argparse.Namespace)) or is_graph(value) or is_store(value):
        return True
    is_machinery = isinstance(value, (torch.optim.Optimizer, torch.utils.data.Dataset))
    return _is_users(type(value)) and hasattr(value, "__dict__") and not is_machinery


def _contents(container: Any) -> Any:
    if isinstance(container, (dict, list)):
        return dict(container) if isinstance(container, dict) else list(container)
    if isinstance(container, tuple):
        return container[0].get(container[1], _ABSENT)
    with suppress(ValueError):
        return container.cell_contents if isinstance(container, CellType) else None
    return _ABSENT


def _differences(container: Any, old: Any, new: Any) -> Iterator[Effect]:
    """What turns the old contents into the new."""
    if isinstance(container, dict):
        for key in old.keys() - new.keys():
            yield Effect(functools.partial(container.pop, key), None)
        for key, value in new.items():
            if old.get(key, _ABSENT) is not value:
                yield Effect(functools.partial(container.__setitem__, key), value)
    elif isinstance(container, list):
        shared = next((at for at, (a, b) in enumerate(zip(old, new)) if a is not b), min(len(old), len(new)))
        if shared < max(len(old), len(new)):
            yield Effect(functools.partial(container.__setitem__, slice(shared, None)), new[shared:])
    elif old is not new and isinstance(container, tuple):
        yield Effect(functools.partial(container[0].__setitem__, container[1]), new)
    elif old is not new:
        yield Effect(functools.partial(setattr, container, "cell_contents"), new)
