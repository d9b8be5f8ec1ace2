"""The function mode, for what never reaches the dispatcher: reads of elements, and the ops of C++ extensions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .._native import Error
from . import sparse
from .bounded import eager
from .ranges import get_rows, is_run_time_range, set_rows
from .recording import Capture, unseen

# How to write the ops of C++ extensions such as torch_scatter, by qualified name.
EXTENSIONS: dict[str, Callable[..., Any]] = {}

# Functions of the call that is being made, which may give its result in a better way.
PATTERNS: dict[str, Callable[[list[Call]], torch.Tensor | None]] = {}

_READS = {"item", "tolist", "numpy", "__array__", "__dlpack__", "__bool__", "__int__", "__index__", "__float__"}
_SHOWS = {"__repr__", "__str__", "__format__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_DISPATCHED = {"aten", "prims", "zellige", "profiler"}
_REMEMBERED_CALLS = 16


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    result: torch.Tensor | None


class Functions(TorchFunctionMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture
        self._recent: deque[Call] = deque(maxlen=_REMEMBERED_CALLS)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if isinstance(func, (torch._ops.OpOverloadPacket, torch._ops.OpOverload)):
            return self._library_op(func, args, kwargs)
        if name in sparse.MAKERS:
            return sparse.MAKERS[name](*args, **kwargs)
        if any(isinstance(arg, sparse.Sparse) for arg in args):
            asked = getattr(func.__self__, "__name__", "") if name == "__get__" else name
            return sparse.METHODS.get(asked, func)(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and self._capture.bounds_sizes and is_run_time_range(args[1]):
            return get_rows(self._capture, *args) if name == "__getitem__" else set_rows(*args)
        if name in _READS:
            return self._read(func, args, kwargs)
        if name in _SHOWS:
            with unseen():
                return func(eager(args[0]), *args[1:], **kwargs)
        if name in _CONSTRUCTORS:
            args = [self._listed(arg) if isinstance(arg, (list, tuple)) else arg for arg in args]
        if name == "ctc_loss":
            # torch would copy lists of lengths into a tensor without an op.
            args = [*args[:2], *map(torch.as_tensor, args[2:4]), *args[4:]]
        if name == "__set__" and func.__self__ is torch._C.TensorBase.data:
            return self._set_data(func, *args)
        result = PATTERNS[name]([*self._recent, Call(name, args, None)]) if name in PATTERNS else None
        result = func(*args, **kwargs) if result is None else result
        if isinstance(result, torch.Tensor):
            self._recent.append(Call(name, args, result))
        return result

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        elements = self._capture.read(args[0])
        with unseen():
            result = func(elements, *args[1:], **kwargs)
        if hasattr(result, "setflags"):
            # A write to the array would not reach the tensor.
            result.setflags(write=False)
        return result

    def _listed(self, items: Any) -> Any:
        """Nested lists of numbers. torch would read the tensors among them without telling."""
        return tree_map_only(torch.Tensor, self._capture.read, items)

    def _set_data(self, setter: Any, target: torch.Tensor, new: torch.Tensor) -> None:
        if not self._capture.tensors.is_declared(target):
            setter(target, self._capture.exact(new))
            return
        if (target.shape, target.dtype) != (new.shape, new.dtype):
            raise Error("a model cannot change the shape or type of its own tensors in a call")
        target.detach().copy_(new.detach())

    def _library_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        packet = getattr(op, "overloadpacket", op)
        name = packet._qualified_op_name
        if name in EXTENSIONS:
            return EXTENSIONS[name](*args, **kwargs)
        if name.partition("::")[0] in _DISPATCHED:
            return op(*args, **kwargs)
        self._capture.missing.setdefault(name.replace("::", "."), self._capture.origins.current())
        return self._capture.placeholder(lambda: op(*eager(args), **eager(kwargs)))
