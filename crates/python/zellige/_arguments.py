"""A call's arguments: the copies that a run gets, what it read of them, and what it did to them."""

from __future__ import annotations

import collections
import inspect
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _habits
from ._native import Error
from ._room import Extent, Extents
from ._structure import (
    Again,
    Composite,
    Flattener,
    Integer,
    Made,
    Part,
    Same,
    Source,
    TensorAt,
    contents_of,
    is_frozen,
    is_graph_store,
)
from ._watch import Change, Watch, kinds
from ._watch.places import Attributes, Elements, Fields, Items, Place, fingerprint, is_array

# The positional and the named arguments.
Given = tuple[tuple[Any, ...], dict[str, Any]]


class Pattern(NamedTuple):
    """What an argument must be like. `pattern.rs` reads and explains these fields."""

    kind: str
    name: str
    class_: type | None = None
    number: int | None = None
    detail: Any = None
    parts: Sequence[Pattern] = ()


class Spy(dict[Any, Any]):
    """A dict that notes which of its values are taken."""

    __slots__ = ("taken",)
    stands_for = dict
    taken: set[Any]

    def _take(self, keys: Iterable[Any]) -> None:
        if not hasattr(self, "taken"):
            self.taken = set()
        self.taken.update(keys)

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, Tensor) or is_array(value) or not _is_counting(sys._getframe(1), key):
            self._take([key])
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._take([key])
        super().__setitem__(key, value)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Any:
        """With this, C code too goes through `__getitem__`."""
        return super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)


def _taking_all(name: str) -> Callable[..., Any]:
    def method(self: Spy, *args: Any, **kwargs: Any) -> Any:
        self._take(self)
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for (
    _name
) in "values items copy pop popitem setdefault update clear __eq__ __ne__ __or__ __ror__ __ior__ __repr__".split():
    setattr(Spy, _name, _taking_all(_name))


torch.utils._pytree.register_pytree_node(
    Spy, lambda spy: (list(spy.values()), list(spy)), lambda values, keys: dict(zip(keys, values))
)


def _is_counting(frame: FrameType | None, key: Any) -> bool:
    """PyG counts a graph's nodes or edges by going through all its values, and only looks at arrays and matrices."""
    while frame and frame.f_globals.get("__name__", "").startswith("torch_geometric.data."):
        if frame.f_code.co_name in ("num_nodes", "num_edges"):
            return frame.f_code.co_name != key and not str(key).startswith("adj")
        frame = frame.f_back
    return False


def _parameter_names(model: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{position}]" for position in range(count - len(names)))]


class Arguments(Flattener):
    def __init__(self, model: Callable[..., Any], given: Given, shared: Container[int] = ()) -> None:
        """The objects whose `id` is in `shared` are not copied, since the model reaches them by itself too."""
        super().__init__()
        self.given = given
        # What is passed on as it is, with its path.
        self.roots: list[tuple[Any, str]] = []
        self.integers: dict[str, int] = {}
        self._shared = shared
        self._names: dict[int, str] = {}
        self._stores: set[int] = set()
        self._copies = Source(())
        self._places: dict[int, list[Place]] = {}
        args, kwargs = given
        self._parameters = _parameter_names(model, len(args))
        self._positional = [self.flatten(*pair) for pair in zip(args, self._parameters)]
        self._named = {name: self.flatten(value, name) for name, value in kwargs.items()}

    def flatten(self, value: Any, path: str) -> Part:
        if id(value) not in self._numbers and (id(value) in self._shared or _is_passed_on(value)):
            part = self.opaque(value, path)
        else:
            if is_graph_store(value):
                self._stores.add(id(vars(value)["_mapping"]))
            part = super().flatten(value, path)
        if type(value) is int and path not in self.integers:
            self.integers[path] = value
            part = Integer(value, path)
        self._names[id(part)] = path.removesuffix("._mapping")
        if isinstance(part, (Same, Composite)):
            self.roots.append((part.value if isinstance(part, Same) else part.kind, path))
        return part

    def opaque(self, value: Any, path: str) -> Part:
        return Same(value)

    def positions_named(self, name: str) -> list[int]:
        """The tensors that are the argument or field with this name, or are in it."""
        return [at for at, path in enumerate(self.paths) if path == name or path.startswith((f"{name}.", f"{name}["))]

    def extents(self) -> Extents:
        """Every size that could change between calls. Tensors that a path does not tell apart are left out."""
        uses = collections.Counter(self.paths)
        tensors = (pair for pair in zip(self.paths, self.tensors) if uses[pair[0]] == 1 and not pair[1].is_nested)
        axes = {Extent(path, axis): size for path, tensor in tensors for axis, size in enumerate(tensor.shape)}
        return axes | {Extent(path): value for path, value in self.integers.items()}

    def may_lack(self, name: str) -> bool:
        """Whether a name is that of an argument which this call leaves out, or gives without tensors."""
        return name in self._parameters or name in self._named or name in self.plain

    def copies(
        self, tensors: Sequence[Tensor], spies_on_dicts: bool = False, integers: Mapping[str, Any] | None = None
    ) -> Given:
        """The arguments with other tensors, in new containers, which are watched for changes."""
        dicts = (number for number, value in enumerate(self.objects) if type(value) is dict)
        spied = {number: Spy for number in dicts if self._is_spied_on(self.objects[number], spies_on_dicts)}
        source = self._copies = Source(tensors, dict_classes=spied, integers=integers or {})
        args = tuple(part.build(source) for part in self._positional)
        kwargs = {name: part.build(source) for name, part in self._named.items()}
        self._places = {number: _places_in(value) for number, value in source.made.items()}
        return args, kwargs

    def _is_spied_on(self, mapping: dict[Any, Any], spies_on_dicts: bool) -> bool:
        return id(mapping) in self._stores or spies_on_dicts and len(mapping) > 1

    @property
    def has_spies_for_dicts(self) -> bool:
        return any(id(self.objects[number]) not in self._stores for number in self._copies.dict_classes)

    def numbers(self) -> dict[int, int]:
        """The number of each copy that stands for its original after the call, by its `id`."""
        are_apart = _habits.follows_poptorch and bool(self._changes_to_copies())
        return {
            id(value): number
            for number, value in self._copies.made.items()
            if not is_frozen(value) and (isinstance(value, Tensor) or not are_apart)
        }

    def changes(self) -> list[tuple[int, Change]]:
        """What must be done to the originals, each with its container's number.

        PopTorch also gives `forward` new containers, but leaves the user's as they were.
        """
        return [] if _habits.follows_poptorch else self._changes_to_copies()

    def _changes_to_copies(self) -> list[tuple[int, Change]]:
        return [
            (number, change)
            for number, places in self._places.items()
            for place in places
            for change in place.changes()
        ]

    def pattern(self, watch: Watch, of_tensor: Callable[[int, str], Pattern], counts: Mapping[Extent, int]) -> Pattern:
        """What later calls must be like. `of_tensor` gives the pattern of the tensor at a position."""
        maker = _Patterns(self, watch, of_tensor, counts)
        positional = Pattern("sequence", "the number of arguments", parts=list(map(maker.of, self._positional)))
        named = Pattern(
            "mapping", "the arguments' names", None, None, list(self._named), list(map(maker.of, self._named.values()))
        )
        return Pattern("sequence", "the call", parts=[positional, named])


def _is_passed_on(value: Any) -> bool:
    """Modules, functions and users' kinds of tensor are not copied."""
    if isinstance(value, Tensor):
        return type(value) not in (Tensor, torch.nn.Parameter) and not hasattr(type(value), "as_tensor")
    is_graph = hasattr(type(value), "stores") or is_graph_store(value)
    return callable(value) and not is_graph and not isinstance(value, weakref.ref)


def _places_in(value: Any) -> list[Place]:
    places: list[Place] = []
    if isinstance(value, Tensor):
        return places
    if isinstance(value, dict):
        places.append(Items(value, ""))
    elif isinstance(value, (list, set, collections.deque)):
        places.append(Elements(value, ""))
    if kinds.has_attributes(type(value)):
        places.append(Attributes(value, "", bool))
    if (slots := kinds.slots_of(value.__class__)) and not isinstance(value, Spy):
        places.append(Fields(value, "", slots))
    return places


_UNREAD = Pattern("any", "")


class _Patterns:
    def __init__(
        self, arguments: Arguments, watch: Watch, of_tensor: Callable[[int, str], Pattern], counts: Mapping[Extent, int]
    ) -> None:
        self._arguments = arguments
        self._counts = counts
        self._was_named = watch.vocabulary.was_named
        self._of_tensor = of_tensor
        # The parts that stand for objects, and the numbers of those that are in the pattern so far.
        self._first: dict[int, Part] = {}
        self._placed: set[int] = set()
        for part in [*arguments._positional, *arguments._named.values()]:
            self._index(part)

    def _index(self, part: Part) -> None:
        if isinstance(part, (TensorAt, Composite)):
            self._first[part.number] = part
        if isinstance(part, Composite):
            for inner in [*part.items, *(part.attributes or {}).values(), *part.slots.values()]:
                self._index(inner)
        elif isinstance(part, Made):
            self._index(part.part)

    def of(self, part: Part) -> Pattern:
        name = self._arguments._names.get(id(part), "an argument")
        if isinstance(part, Integer) and Extent(part.path) in self._counts:
            return Pattern("count", name, int, detail=self._counts[Extent(part.path)])
        if isinstance(part, Same):
            return _of_value(part.value, name)
        if isinstance(part, Made):
            if part.inverse is None:
                return _UNREAD
            inner = Pattern("sequence", name, parts=[self.of(part.part)])
            return Pattern("through", name, None, None, _or_none(part.inverse), [inner])
        assert isinstance(part, (Again, TensorAt, Composite))
        if part.number in self._placed:
            return Pattern("again", name, detail=part.number)
        self._placed.add(part.number)
        first = self._first[part.number]
        if isinstance(first, TensorAt):
            pattern = self._of_tensor(first.position, name)
        else:
            assert isinstance(first, Composite)
            pattern = self._of_composite(first, name)
        original = self._arguments.objects[part.number]
        return pattern._replace(class_=type(original), number=None if is_frozen(original) else part.number)

    def _fields(self, fields: dict[str, Part], name: str) -> Pattern:
        parts = [self.of(part) if self._was_named(key) else _UNREAD for key, part in fields.items()]
        return Pattern("mapping", f"the attributes of {name}", None, None, list(fields), parts)

    def _of_composite(self, part: Composite, name: str) -> Pattern:
        copy = self._arguments._copies.made[part.number]
        items = Pattern("same", name)
        if part.keys is not None:
            taken = getattr(copy, "taken", ()) if isinstance(copy, Spy) else part.keys
            parts = [self.of(item) if key in taken else _UNREAD for key, item in zip(part.keys, part.items)]
            items = Pattern("mapping", f"the keys of {name}", None, None, part.keys, parts)
        elif isinstance(copy, (tuple, list, set, frozenset, collections.deque)):
            items = Pattern("sequence", f"the length of {name}", parts=list(map(self.of, part.items)))
        if part.kind in (tuple, list, dict):
            return items
        attributes = self._fields(part.attributes or {}, name)
        if items.kind == "same" and part.attributes is not None and not kinds.slots_of(part.kind):
            return Pattern("attributes", name, parts=[attributes])
        contents = Pattern("sequence", name, parts=[items, attributes, self._fields(part.slots, name)])
        return Pattern("through", name, None, None, contents_of, [contents])


def _or_none(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def attempt(value: Any) -> Any:
        try:
            return [function(value)]
        except (AttributeError, RuntimeError, TypeError):
            return []

    return attempt


def _of_value(value: Any, name: str) -> Pattern:
    is_a_value = is_array(value) or kinds.is_stateless(value) and type(value) not in kinds.NUMBERS_AND_TEXT - {complex}
    if not is_a_value or callable(value):
        return Pattern("same", name, detail=value)
    try:
        return Pattern(
            "through", name, type(value), None, fingerprint, [Pattern("same", name, detail=fingerprint(value))]
        )
    except TypeError:
        return Pattern("same", name, detail=value)


def first_part(tensor: Tensor, name: str, parts: int) -> Tensor:
    if parts == 1:
        return tensor
    if tensor.dim() == 0 or len(tensor) % parts:
        raise Error(f"{name} has the shape {list(tensor.shape)}, whose first axis does not divide into {parts} parts")
    return tensor.detach()[: len(tensor) // parts]
