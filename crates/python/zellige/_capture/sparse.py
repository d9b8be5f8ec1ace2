"""torch's sparse matrices inside a capture, as edge lists in dense tensors.

Everything here is written above autograd, in ordinary ops, so gradients need nothing more.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import Error

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def ptr_of_index(index: Tensor, size: Any) -> Tensor:
    return index.new_zeros(size + 1).index_add(0, index + 1, torch.ones_like(index)).cumsum(0)


def index_of_ptr(ptr: Tensor, count: Any) -> Tensor:
    return ptr.new_zeros(count + 1).index_add(0, ptr[1:], torch.ones_like(ptr[1:]))[:count].cumsum(0)


class Sparse(Tensor):
    """Once it is coalesced, the entries are in the order of its layout. An op that is not here is refused."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Sparse], rows: Tensor, columns: Tensor, entries: Tensor, *_: Any) -> Sparse:  # noqa: PYI034
        wrapper: Sparse = Tensor._make_wrapper_subclass(cls, (0, 0), dtype=entries.dtype)  # type: ignore[attr-defined]
        return wrapper

    def __init__(
        self, rows: Tensor, columns: Tensor, entries: Tensor, sizes: Any, form: torch.layout, ordered: bool
    ) -> None:
        self.rows = rows.long()
        self.columns = columns.long()
        self.entries = entries
        self.sizes = (*sizes[:2], *entries.shape[1:])
        self.form = form
        self.ordered = ordered

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Error("a sparse tensor of a capture was used after its call")

    def with_entries(self, entries: Tensor) -> Sparse:
        return Sparse(self.rows, self.columns, entries, self.sizes, self.form, self.ordered)

    def in_form(self, form: torch.layout) -> Sparse:
        """The matrix in a layout, with each position once."""
        if self.ordered and (form == CSC) == (self.form == CSC):
            return Sparse(self.rows, self.columns, self.entries, self.sizes, form, True)
        height, width = self.sizes[:2]
        keys = self.columns * height + self.rows if form == CSC else self.rows * width + self.columns
        if self.ordered:
            order = keys.argsort()
            return Sparse(self.rows[order], self.columns[order], self.entries[order], self.sizes, form, True)
        keys, slots = keys.unique(return_inverse=True)
        entries = self.entries.new_zeros(keys.shape[0], *self.sizes[2:]).index_add(0, slots, self.entries)
        rows, columns = (keys % height, keys // height) if form == CSC else (keys // width, keys % width)
        return Sparse(rows, columns, entries, self.sizes, form, True)

    def dense(self) -> Tensor:
        return self.entries.new_zeros(self.sizes).index_put((self.rows, self.columns), self.entries, accumulate=True)

    def pattern(self) -> Tensor:
        return self.with_entries(torch.ones(self.rows.shape)).dense()

    def transposed(self) -> Sparse:
        form = {COO: COO, CSR: CSC, CSC: CSR}[self.form]
        return Sparse(self.columns, self.rows, self.entries, self.sizes[1::-1], form, form != COO)

    def times(self, other: Tensor, reduce: str = "sum") -> Tensor:
        if isinstance(other, Sparse):
            # Only the sizes bound the entries of such a product, so it is dense on the tiles in any case.
            return _of_dense(self.dense() @ other.dense(), self.pattern() @ other.pattern() > 0, self.form)
        messages = other.index_select(0, self.columns) * self.entries.view(-1, *[1] * (other.dim() - 1))
        zeros = messages.new_zeros(self.sizes[0], *other.shape[1:])
        if reduce in ("sum", "add"):
            return zeros.index_add(0, self.rows, messages)
        reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
        return zeros.scatter_reduce(0, self.rows.unsqueeze(1).expand_as(messages), messages, reduce, include_self=False)

    def selected(self, dim: int, index: Tensor) -> Sparse:
        return _of_dense(self.dense().index_select(dim, index), self.pattern().index_select(dim, index) > 0, COO)


def _of_dense(values: Tensor, pattern: Tensor, form: torch.layout) -> Sparse:
    if pattern.dim() != 2:
        raise Error("a sparse tensor must have two sparse axes")
    rows, columns = pattern.nonzero().unbind(1)
    return Sparse(rows, columns, values[pattern], values.shape, COO, True).in_form(form)


def _coo(
    indices: Any, values: Any, size: Any = None, *, is_coalesced: Any = None, dtype: Any = None, **_: Any
) -> Sparse:
    indices = torch.as_tensor(indices)
    if indices.shape[0] != 2:
        raise Error("a sparse tensor must have two sparse axes")
    size = size or (indices.amax(1) + 1).tolist()
    return Sparse(indices[0], indices[1], torch.as_tensor(values, dtype=dtype), size, COO, bool(is_coalesced))


def _csr(crow_indices: Tensor, col_indices: Tensor, values: Tensor, size: Any = None, **_: Any) -> Sparse:
    size = size or (crow_indices.shape[0] - 1, int(col_indices.max()) + 1)
    return Sparse(index_of_ptr(crow_indices, col_indices.shape[0]), col_indices, values, size, CSR, True)


def _csc(ccol_indices: Tensor, row_indices: Tensor, values: Tensor, size: Any = None, **_: Any) -> Sparse:
    return _csr(ccol_indices, row_indices, values, size and size[1::-1]).transposed()


def _converted(tensor: Tensor, form: torch.layout) -> Sparse:
    return tensor.in_form(form) if isinstance(tensor, Sparse) else _of_dense(tensor, tensor != 0, form)


# The functions that make a sparse tensor, by name.
MAKERS: dict[str, Callable[..., Any]] = {
    "sparse_coo_tensor": _coo,
    "sparse_csr_tensor": _csr,
    "sparse_csc_tensor": _csc,
    "to_sparse": lambda tensor, *_, layout=None, **__: _converted(tensor, layout or COO),
    "to_sparse_coo": lambda tensor: _converted(tensor, COO),
    "to_sparse_csr": lambda tensor: _converted(tensor, CSR),
    "to_sparse_csc": lambda tensor: _converted(tensor, CSC),
}


def _product(left: Tensor, right: Tensor, reduce: str = "sum") -> Tensor:
    if isinstance(left, Sparse):
        return left.times(right, reduce)
    assert isinstance(right, Sparse)
    return right.transposed().times(left.t()).t()


def _scaled(left: Any, right: Any) -> Sparse:
    matrix, factor = (left, right) if isinstance(left, Sparse) else (right, left)
    if isinstance(factor, Sparse):
        return _of_dense(matrix.dense() * factor.dense(), matrix.pattern() * factor.pattern() > 0, matrix.form)
    if isinstance(factor, Tensor):
        factor = factor.expand(matrix.sizes)[matrix.rows, matrix.columns]
    scaled: Sparse = matrix.with_entries(matrix.entries * factor)
    return scaled


def _sum(left: Tensor, right: Tensor) -> Tensor:
    if not (isinstance(left, Sparse) and isinstance(right, Sparse)):
        left, right = (side.dense() if isinstance(side, Sparse) else side for side in (left, right))
        return left + right
    rows, columns, entries = (
        torch.cat([vars(left)[name], vars(right)[name]]) for name in ("rows", "columns", "entries")
    )
    return Sparse(rows, columns, entries, left.sizes, COO, False).in_form(left.form)


def _declared(self: Sparse, ordered: bool) -> Sparse:
    self.ordered = ordered
    return self


def _of_entries(name: str) -> Callable[..., Sparse]:
    return lambda self, *args, **kwargs: self.with_entries(getattr(self.entries, name)(*args, **kwargs))


# The functions and properties that take one, by name.
METHODS: dict[str, Callable[..., Any]] = {
    "layout": lambda self: self.form,
    "is_sparse": lambda self: self.form == COO,
    "is_sparse_csr": lambda self: self.form == CSR,
    "shape": lambda self: torch.Size(self.sizes),
    "size": lambda self, dim=None: torch.Size(self.sizes) if dim is None else self.sizes[dim],
    "numel": lambda self: math.prod(self.sizes),
    **dict.fromkeys(("dim", "ndim"), lambda self: len(self.sizes)),
    "sparse_dim": lambda self: 2,
    "dense_dim": lambda self: len(self.sizes) - 2,
    "requires_grad": lambda self: self.entries.requires_grad,
    "_nnz": lambda self: self.rows.shape[0],
    **dict.fromkeys(("indices", "_indices"), lambda self: torch.stack([self.rows, self.columns])),
    "values": lambda self: self.entries,
    "_values": lambda self: self.entries.detach(),
    "row_indices": lambda self: self.rows,
    "col_indices": lambda self: self.columns,
    "crow_indices": lambda self: ptr_of_index(self.rows, self.sizes[0]),
    "ccol_indices": lambda self: ptr_of_index(self.columns, self.sizes[1]),
    "is_coalesced": lambda self: self.ordered,
    "_coalesced_": _declared,
    "coalesce": lambda self: self.in_form(COO),
    "to_dense": Sparse.dense,
    **dict.fromkeys(("t", "T"), Sparse.transposed),
    "transpose": lambda self, a, b: self if (a - b) % 2 == 0 else self.transposed(),
    "index_select": Sparse.selected,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "spmm", "_sparse_mm"), _product),
    "mul": _scaled,
    "add": _sum,
    "sub": lambda left, right: _sum(left, _scaled(right, -1) if isinstance(right, Sparse) else -right),
    **{
        name: _of_entries(name)
        for name in ("detach", "clone", "to", "float", "double", "half", "bool", "int", "long", "neg", "abs", "sign")
    },
}
