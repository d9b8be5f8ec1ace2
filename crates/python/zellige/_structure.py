"""Takes nested arguments and results apart into tensors and a shape that can be compared, and puts them together."""

from __future__ import annotations

import copy
import enum
import sys
import weakref
from collections.abc import Container, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._capture.bounded import SYMBOLIC
from ._capture.recording import running, unseen

Structure = Any

TENSOR = "tensor"
_PLAIN = {type(None), bool, int, float, complex, str, bytes, slice, range, torch.Size, torch.dtype, torch.device}
# Objects that refer to each other are taken as they are from this depth on.
_DEEPEST = 12


class Leaf:
    """A part of a structure that knows how to make its value."""

    def build(self, tensors: Iterator[Tensor]) -> Any:
        raise NotImplementedError


class Same(Leaf):
    """An object that is passed on as it is."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return self.value


class Constant(Leaf):
    """A tensor whose elements are part of the program."""

    def __init__(self, tensor: Tensor) -> None:
        self.type = tensor.dtype, tensor.shape
        with unseen():
            self.elements = tensor.detach().flatten().tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (other.type, other.elements) == (self.type, self.elements)

    def build(self, tensors: Iterator[Tensor]) -> Tensor:
        return torch.tensor(self.elements, dtype=self.type[0]).view(self.type[1])


class Array(Leaf):
    """A NumPy array, which is a plain value."""

    def __init__(self, array: Any) -> None:
        self.array = array.copy()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Array) and self.matches(other.array)

    def matches(self, array: Any) -> bool:
        own = self.array
        return bool((array.dtype, array.shape, array.tobytes()) == (own.dtype, own.shape, own.tobytes()))

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return self.array.copy()


# How to make a sparse tensor of each layout, and how to get the dense tensors that it is made of.
_SPARSE_PARTS: dict[torch.layout, tuple[Any, tuple[str, ...]]] = {
    torch.sparse_coo: (torch.sparse_coo_tensor, ("_indices", "_values")),
    torch.sparse_csr: (torch.sparse_csr_tensor, ("crow_indices", "col_indices", "values")),
    torch.sparse_csc: (torch.sparse_csc_tensor, ("ccol_indices", "row_indices", "values")),
}


class Matrix(Leaf):
    """A sparse tensor, which crosses to the device as its indices and values."""

    def __init__(self, matrix: Tensor, tensors: list[Tensor]) -> None:
        self.layout = matrix.layout
        self.options: dict[str, Any] = {"size": [int(size) for size in matrix.shape]}
        if self.layout is torch.sparse_coo:
            self.options["is_coalesced"] = matrix.is_coalesced()
        tensors += (getattr(matrix, part)() for part in _SPARSE_PARTS[self.layout][1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matrix) and vars(other) == vars(self)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        make, parts = _SPARSE_PARTS[self.layout]
        return make(*[next(tensors) for _ in parts], **self.options)


class Texts(Leaf):
    """A string for each graph of a batch. Most models never look at them, and then they do not decide the program."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = list(texts)
        self.is_read = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Texts) and (not (self.is_read or other.is_read) or self.texts == other.texts)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return _WatchedTexts(self)


class _WatchedTexts(Sequence[str]):
    __slots__ = ("_leaf",)

    def __init__(self, leaf: Texts) -> None:
        self._leaf = leaf

    def _read(self) -> list[str]:
        self._leaf.is_read = True
        return self._leaf.texts

    def __getitem__(self, position: Any) -> Any:
        return self._read()[position]

    def __len__(self) -> int:
        return len(self._read())

    def __eq__(self, other: object) -> bool:
        return self._read() == other


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


class Record(Leaf):
    """An object that is its attributes, such as a dataclass or PyG's `Data`."""

    def __init__(self, value: object, tensors: list[Tensor], kept: Container[int], depth: int) -> None:
        self.kind = type(value)
        # PyG's stores point back at their `Data`, which is this record or one around it.
        fields = {name: item for name, item in vars(value).items() if not isinstance(item, weakref.ref)}
        self.backlinks = [name for name in vars(value) if name not in fields]
        if is_store(value) and not running():
            mapping = fields["_mapping"].items()
            fields["_mapping"] = {key: Texts(item) if _is_texts(item) else item for key, item in mapping}
        self.fields = flatten(fields, tensors, kept, depth)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and (other.kind, other.fields) == (self.kind, self.fields)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        value: Any = object.__new__(self.kind) if self.kind.__new__ is object.__new__ else self.kind.__new__(self.kind)
        vars(value).update(unflatten(self.fields, tensors), **dict.fromkeys(self.backlinks))
        if is_graph(value):
            for store in value.stores:
                vars(store)["_parent"] = weakref.ref(value)
        return value


def is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def is_graph(value: object) -> bool:
    data = sys.modules.get("torch_geometric.data.data")
    return data is not None and isinstance(value, data.BaseData)


def is_store(value: object) -> bool:
    return type(value).__module__ == "torch_geometric.data.storage"


def _is_record(value: object) -> bool:
    is_opaque = callable(value) or isinstance(value, (ModuleType, enum.Enum))
    return is_graph(value) or is_store(value) or (hasattr(value, "__dict__") and not is_opaque)


def flatten(value: Any, tensors: list[Tensor], kept: Container[int] = (), depth: int = 0) -> Structure:
    """Appends the tensors in `value`. The objects whose `id` is in `kept` are not looked into."""
    kind = type(value)
    if kind is Tensor and not kept and value.layout is torch.strided:
        tensors.append(value)
        return TENSOR
    if kind in _PLAIN:
        return kind, value
    if id(value) in kept or depth > _DEEPEST:
        return Same(value)
    if isinstance(value, (tuple, list)):
        return kind, [flatten(item, tensors, kept, depth + 1) for item in value]
    if isinstance(value, dict):
        items = [flatten(item, tensors, kept, depth + 1) for item in value.values()]
        return kind, items, list(value), getattr(value, "default_factory", None)
    if isinstance(value, Tensor) and value.layout in _SPARSE_PARTS:
        return Matrix(value, tensors)
    if isinstance(value, Tensor):
        # PyG's `EdgeIndex` and `Index` wrap a tensor with caches of their own.
        tensors.append(value.as_tensor() if hasattr(value, "as_tensor") else value)
        return TENSOR
    return _leaf(value, tensors, kept, depth + 1)


def _leaf(value: Any, tensors: list[Tensor], kept: Container[int], depth: int) -> Structure:
    if isinstance(value, Leaf):
        return value
    if isinstance(value, _WatchedTexts):
        return flatten(list(value), tensors)
    if isinstance(value, SYMBOLIC):
        return flatten(value.node.exact(), tensors)
    if is_array(value):
        return Array(value)
    if _is_record(value):
        return Record(value, tensors, kept, depth)
    if isinstance(value, (set, frozenset)) or type(value).__module__ == "numpy":
        return None, copy.copy(value)
    return Same(value)


def unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    if structure is TENSOR:
        return next(tensors)
    if isinstance(structure, Leaf):
        return structure.build(tensors)
    kind, parts, *mapping = structure
    if kind is None or kind in _PLAIN:
        return parts
    items = [unflatten(part, tensors) for part in parts]
    if not mapping:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    keys, default_factory = mapping
    result = kind(default_factory) if default_factory else kind()
    result.update(zip(keys, items))
    return result


def opaque_parts(structure: Structure) -> Iterator[object]:
    """The objects that a structure passes on as they are."""
    if isinstance(structure, Same):
        yield structure.value
    elif isinstance(structure, Record):
        yield from opaque_parts(structure.fields)
    elif isinstance(structure, tuple) and isinstance(structure[1], list):
        for part in structure[1]:
            yield from opaque_parts(part)
