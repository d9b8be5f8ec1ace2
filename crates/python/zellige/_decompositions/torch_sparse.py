"""The C++ ops behind torch_sparse's `SparseTensor`. Its other methods are ordinary torch."""

from typing import Any

import torch
from torch import Tensor

from .._capture import sparse
from .extensions import extends, segment_csr

extends("torch_sparse::ind2ptr")(sparse.ptr_of_index)
extends("torch_sparse::ptr2ind")(sparse.index_of_ptr)


def _product(reduce: str, ptr: Tensor, columns: Tensor, entries: Tensor | None, dense: Tensor) -> Any:
    messages = dense.index_select(-2, columns)
    if entries is not None:
        messages = messages * entries.unsqueeze(1)
    return segment_csr(reduce, messages, ptr.expand(*dense.shape[:-2], -1))


@extends("torch_sparse::spmm_sum")
def spmm_sum(_rows: Any, ptr: Tensor, columns: Tensor, entries: Tensor | None, *caches_and_dense: Any) -> Any:
    return _product("sum", ptr, columns, entries, caches_and_dense[-1])


@extends("torch_sparse::spmm_mean")
def spmm_mean(_rows: Any, ptr: Tensor, columns: Tensor, entries: Tensor | None, *caches_and_dense: Any) -> Any:
    return _product("mean", ptr, columns, entries, caches_and_dense[-1])


@extends("torch_sparse::spmm_min")
def spmm_min(ptr: Tensor, columns: Tensor, entries: Tensor | None, dense: Tensor) -> Any:
    return _product("min", ptr, columns, entries, dense)


@extends("torch_sparse::spmm_max")
def spmm_max(ptr: Tensor, columns: Tensor, entries: Tensor | None, dense: Tensor) -> Any:
    return _product("max", ptr, columns, entries, dense)


@extends("torch_sparse::non_diag_mask")
def non_diag_mask(rows: Tensor, columns: Tensor, height: int, width: int, offset: int) -> Tensor:
    """Where a matrix's sorted entries lie once a whole diagonal, which it lacks, has been put among them."""
    first_row = max(-offset, 0)
    length = min(height - first_row, width - max(offset, 0))
    diagonal_before = (rows - first_row + (columns > rows + offset)).clamp(0, length)
    positions = torch.arange(rows.shape[0]) + diagonal_before
    return torch.zeros(rows.shape[0] + length, dtype=torch.bool).index_fill(0, positions, True)
