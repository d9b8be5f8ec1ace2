"""The function modes, for what never reaches the dispatcher: reads of elements, and the ops of C++ extensions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .. import _habits
from .._native import Error
from . import custom_ops, devices, sparse
from .elements import has_tensors, is_unread_memory, stacked
from .ranges import get_rows, is_run_time_range, set_rows
from .recorded import Bounded, Recorded
from .recording import Capture
from .run import Run, unseen
from .storage import Storage
from .views import keep_in_chain, shortened

# How to write the ops of C++ extensions such as torch_scatter, by qualified name.
EXTENSIONS: dict[str, Callable[..., Any]] = {}

# Better ways to record some of torch's functions, above autograd, by name. One may return `NotImplemented`.
OVERRIDES: dict[str, Callable[..., Any]] = {}

ATTENTION = "scaled_dot_product_attention"

_READS = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__"}
_SHOWS = {"__repr__", "__str__", "__format__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_STORAGES = {"untyped_storage", "storage", "_typed_storage"}
_LOSSES = {"cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}


def _is_mean_over_labels(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """PopTorch has no weights for the classes, so a loss with them stays torch's."""
    if name not in ("nll_loss", "cross_entropy") or kwargs.get("reduction") != "mean" or args[1].is_floating_point():
        return False
    return all(kwargs.get(option) is None for option in ("weight", "size_average", "reduce"))


class Losses(TorchFunctionMode):
    """Notes what torch's loss functions give, and hands each function to `call` with PopTorch's device as the CPU."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is torch.nn.functional.multi_head_attention_forward:
            func = self._showing_attention(func)
        if name == "__get__" and (told := devices.answer(func, sys._getframe(1))) is not None:
            return told
        if name == "ipu" or func is torch.device:
            return args[0] if name == "ipu" else func(*args, **kwargs or {})
        args, kwargs = devices.with_wide_index(name, *devices.on_the_cpu(args, kwargs or {}))
        is_labelled_mean = _habits.follows_poptorch and _is_mean_over_labels(name, args, kwargs)
        result = (self._mean_over_labels if is_labelled_mean else self.call)(func, name, args, kwargs)
        if name in _LOSSES or name.endswith("_loss"):
            self._run.torch_losses.append(result)
        return result

    def _mean_over_labels(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Where every label is ignored, as in a batch of padding, PopTorch's mean is 0 and torch's is NaN."""
        losses: Tensor = self.call(func, name, args, kwargs | {"reduction": "none"})
        wide = torch.promote_types(losses.dtype, torch.float32)
        count: Tensor = (args[1] != kwargs["ignore_index"]).sum(dtype=wide)
        return (losses.sum(dtype=wide) / count.clamp(min=1)).to(losses.dtype)

    def _showing_attention(self, func: Any) -> FunctionType:
        """A mode sees nothing within a function that it has seen. This copy of one lets it see the attention."""

        def attend(*args: Any, **kwargs: Any) -> Any:
            return self.call(func.__globals__[ATTENTION], ATTENTION, args, kwargs)

        return FunctionType(func.__code__, func.__globals__ | {ATTENTION: attend}, func.__name__, func.__defaults__)

    def call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Functions(Losses):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._capture = capture
        # The recording sets `.grad` itself for the optimiser's hooks.
        self.is_in_forward = True

    def call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(func, (torch._ops.OpOverloadPacket, torch._ops.OpOverload)):
            return self._library_op(func, args, kwargs)
        if name in sparse.MAKERS:
            return sparse.MAKERS[name](*args, **kwargs)
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
        if any(isinstance(arg, sparse.Sparse) for arg in args):
            return sparse.METHODS.get(name, func)(*args, **kwargs)
        if (outcome := self._on_memory(func, name, args, kwargs)) is not NotImplemented:
            return outcome
        if name in ("__getitem__", "__setitem__"):
            if self._capture.approach.bounds_sizes and is_run_time_range(args[1]) and args[0].dim():
                return get_rows(self._capture, *args) if name == "__getitem__" else set_rows(*args)
            args = args[0], _index_of_tensors(args[1]), *args[2:]
        elif name in _CONSTRUCTORS and (made := _constructed(name, args, kwargs)) is not None:
            return made
        elif name == "ctc_loss":
            # torch would copy lists of lengths into a tensor without an op.
            args = [*args[:2], *map(torch.as_tensor, args[2:4]), *args[4:]]
        elif name == "tensor_split":
            args = [args[0], *tree_map_only(Tensor, self._listed, args[1:])]
        self._note(name, args)
        result = OVERRIDES[name](*args, **kwargs) if name in OVERRIDES else NotImplemented
        result = self._guarded(func, name, args, kwargs) if result is NotImplemented else result
        return shortened(args[0], result) if args and isinstance(result, Tensor) else result

    def _listed(self, tensor: Tensor) -> Any:
        return self._capture.elements.read(tensor, Tensor.tolist)

    def _guarded(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not is_unread_memory(error):
                raise
            self._capture.refusal = Error(f"{name} at {self._capture.origins.current()} reads a tensor without an op")
            raise self._capture.refusal from None

    def _note(self, name: str, args: Any) -> None:
        """Sees the calls that depend on more of a real tensor than its elements, shape and type."""
        capture = self._capture
        if name == "storage_offset" or name == "as_strided" and len(args) != 3:
            capture.reads_offsets = True
        if name in ("register_hook", "retain_grad"):
            keep_in_chain(args[0])
        is_real = bool(args) and isinstance(args[0], Tensor) and not isinstance(args[0], Recorded)
        if name in ("grad", "grad=", "requires_grad_", "requires_grad=") and is_real:
            with unseen():
                capture.externals.declare(args[0], capture.watch.tensors.get(id(args[0]), (None,))[0])
        if self.is_in_forward and (name == "backward" or name in ("grad", "grad=") and is_real):
            capture.watch.distrust(f"the model uses .grad at {capture.origins.current()}")

    def _on_memory(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The calls that would reach a tensor's memory."""
        elements = self._capture.elements
        if name in _READS:
            return elements.read(args[0], func)
        if name in _SHOWS:
            return elements.shown(args[0], lambda tensor: func(tensor, *args[1:], **kwargs))
        if name == "numpy":
            return elements.as_array(args[0])
        if name in ("__array__", "__dlpack__"):
            return getattr(elements.as_array(args[0]), name)(*args[1:], **kwargs)
        if name in ("apply_", "map_", "map2_"):
            operands = [elements.read(tensor, Tensor.clone) for tensor in args[:-1]]
            with unseen():
                func(*operands, args[-1])
            return args[0].copy_(self._capture.constant(operands[0]))
        if name == "__deepcopy__":
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if name in _STORAGES:
            return Storage.of(self._capture, args[0])
        if name in ("data_ptr", "const_data_ptr"):
            self._capture.gave_address = True
            return Storage.of(self._capture, args[0]).address_of(args[0])
        if name == "data=":
            return self._set_data(func, *args)
        return NotImplemented

    def _set_data(self, setter: Any, target: Tensor, new: Tensor) -> None:
        capture = self._capture
        if torch.nn.parameter.is_lazy(target):
            # The ops that follow give the weight its first values, on the device.
            capture.watch.distrust("a weight was made")
            with unseen():
                setter(target, torch.zeros(new.shape, dtype=new.dtype))
        elif isinstance(target, Recorded) and id(target) not in capture.watch.objects:
            with capture.located("set_data"):
                capture.rebind(target, new)
        elif (target.shape, target.dtype) == (new.shape, new.dtype) and not isinstance(new, Bounded):
            target.detach().copy_(new.detach())
        else:
            capture.refusal = Error("a model cannot change the shape or type of its own tensors in a call")
            raise capture.refusal

    def _library_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        packet = getattr(op, "overloadpacket", op)
        name = packet._qualified_op_name
        if name in EXTENSIONS:
            return EXTENSIONS[name](*args, **kwargs)
        if name.partition("::")[0] in custom_ops.DISPATCHED:
            return op(*args, **kwargs)
        if (result := custom_ops.call(self._capture, self, op, args, kwargs)) is not NotImplemented:
            return result
        with self._capture.located(name):
            return self._capture.unsupported(name.replace("::", "."), op, args, kwargs)


def _index_of_tensors(index: Any) -> Any:
    """An index without lists of tensors in it. torch takes such a list as a tuple if it is the whole index."""
    if not isinstance(index, (list, tuple)) or not has_tensors(index):
        return index
    if isinstance(index, list) and len(index) >= _LONGEST_TUPLE:
        return stacked(index)
    return tuple(stacked(part) if isinstance(part, (list, tuple)) and has_tensors(part) else part for part in index)


_LONGEST_TUPLE = 32


def _constructed(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """What a constructor gives for a list with tensors in it."""
    like, args = (args[0], args[1:]) if name.startswith("new") else (None, args)
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if not isinstance(data, (list, tuple)) or isinstance(data, torch.Size) and name == "new" or not has_tensors(data):
        return None
    dtype = kwargs.get("dtype") or (args[1] if len(args) > 1 else None) or (like.dtype if like is not None else None)
    made = stacked(data)
    return made.to(dtype or made.dtype).requires_grad_(kwargs.get("requires_grad", False))
