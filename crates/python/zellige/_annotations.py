"""What a model's `forward` may call of PopTorch's. Outside a model each does what eager torch would."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _native
from ._capture import loops, primitives
from ._capture.recording import active
from ._capture.run import running
from ._enums import MatMulSerializationMode, OverlapMode
from ._native import Error
from ._overlap import Transfer

_REDUCTIONS: dict[str | int, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "mean": torch.mean, "none": torch.clone}
_LOG_LEVELS = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "OFF"]


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Makes a tensor the loss, after a reduction: `"sum"`, `"mean"` or `"none"`, which trains as a sum."""
    if reduction not in _REDUCTIONS:
        raise Error(f'the reduction is {reduction!r}, but must be "sum", "mean" or "none"')
    loss = _REDUCTIONS[reduction](x)
    if run := running():
        run.declared_losses.append(loss)
    return loss


class NameScope(ContextDecorator):
    """Adds a name to the module path of the ops inside, for errors and profiles."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        push_name_scope(self.name)

    def __exit__(self, *_exception: object) -> None:
        pop_name_scope()


def push_name_scope(name: str) -> None:
    if run := running():
        run.origins.scopes.append(name)


def pop_name_scope() -> None:
    if run := running():
        del run.origins.scopes[-1:]


def isRunningOnIpu() -> bool:
    """Whether `forward` is being captured."""
    return running() is not None


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def setLogLevel(level: str | int) -> None:
    """Writes the compiler's log to stderr: `"TRACE"`, `"DEBUG"`, `"INFO"`, `"WARN"`, `"ERR"` or `"OFF"`."""
    name = _LOG_LEVELS[min(level, len(_LOG_LEVELS) - 1)] if isinstance(level, int) else level.upper()
    _native.set_log_level({"ERR": "ERROR", "TRACE_ALL": "TRACE", "DEBUG_IR": "DEBUG"}.get(name, name))


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Any:
        return primitives.recomputation_checkpoint(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Returns its arguments. If the model must recompute activations to fit, these are kept."""
    pinned = tree_map_only(Tensor, _Checkpoint.apply, tensors) if active() else tensors
    return pinned[0] if len(pinned) == 1 else pinned


def nop(tensor: Tensor) -> Tensor:
    return tensor.clone()


def _hint(name: str) -> None:
    if capture := active():
        capture.choices.take_hint(name)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Returns the tensor. The default plan weighs memory itself."""
    _hint("set_available_memory")
    return tensor


def _overlapped(tensors: Any, mode: OverlapMode, is_output: bool) -> Any:
    capture = active()
    if capture and mode != OverlapMode.NoOverlap:
        for tensor in (leaf for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)):
            capture.overlapped.append(Transfer(int(tensor.numel()) * tensor.element_size(), mode, is_output))
    return tensors


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """Returns the arguments. With I/O tiles and `ShardedExecution`, their next part arrives while one is computed."""
    return _overlapped(input_tensors, mode, False)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """The same for results."""
    return _overlapped(output_tensors, mode, True)


class MultiConv:
    """PopTorch plans the convolutions inside together. zellige's own plan lets independent steps share a superstep."""

    def __enter__(self) -> None:
        _hint("MultiConv")

    def __exit__(self, *_exception: object) -> None:
        pass

    def planType(self, value: Any) -> MultiConv:
        return self

    availableMemoryProportions = enableConvDithering = perConvReservedTiles = cycleBackOff = planType

    def partialsTypes(self, value: Any) -> MultiConv:
        raise Error("a model has one type of partial sums, which Options.Precision.setPartialsType sets")


class Attribute(nullcontext[None]):
    """PopART's own notes on ops, which zellige's compiler has no use for."""

    def __init__(self, **attributes: dict[str, str]) -> None:
        super().__init__()
        _native.log(f"the attributes {list(attributes)} change nothing in zellige")


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    """The product. Under `"poplibs"` it is `factor` products of slices. The default plan splits it if it must."""
    capture = active()
    if not capture or capture.choices.plan != "poplibs" or factor < 2 or mode == MatMulSerializationMode.Disabled:
        return lhs @ rhs
    if mode == MatMulSerializationMode.InputChannels:
        return torch.cat([rows @ rhs for rows in lhs.chunk(factor, -2)], -2)
    if mode == MatMulSerializationMode.OutputChannels:
        return torch.cat([lhs @ columns for columns in rhs.chunk(factor, -1)], -1)
    terms = (left @ right for left, right in zip(lhs.chunk(factor, -1), rhs.chunk(factor, -2)))
    dtype = torch.promote_types(lhs.dtype, torch.float32) if keep_precision else lhs.dtype
    return functools.reduce(torch.add, (term.to(dtype) for term in terms)).to(lhs.dtype)


class _Printed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, title: str, print_gradient: bool) -> Tensor:
        ctx.title = f"{title}_gradient" if print_gradient else None
        _print_in_each_call(title, tensor)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.title:
            _print_in_each_call(ctx.title, gradients[0])
        return gradients[0], None, None


def _print_in_each_call(title: str, tensor: Tensor) -> None:
    if capture := active():
        capture.taps.append((functools.partial(print, f"{title}:"), tensor.clone()))


def ipu_print_tensor(tensor: Tensor, title: str = "", print_gradient: bool = True, *_style: Any, **_named: Any) -> Any:
    """Returns the tensor, and prints it and its gradient after each call, in torch's style."""
    return _Printed.apply(tensor, title, print_gradient)  # type: ignore[no-untyped-call]


# Each list holds one function. A recording guards the list, and so sees when another is given.
_STAND_INS: dict[str, list[Callable[..., Any]]] = {}


def standInFor(name: str, function: Callable[..., Any]) -> None:
    """Has `custom_op` call a torch function for the op with this name, with the op's inputs and attributes."""
    _STAND_INS.setdefault(name, [])[:] = [function]


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[Tensor]:
    """An op of PopART's that is written in C++. It runs as the function that `standInFor` was given."""
    capture = active()
    if name in _STAND_INS:
        if capture:
            with capture.watch.paused():
                capture.watch.reach(_STAND_INS[name], f"what stands in for {name}")
        results = _STAND_INS[name][0](*inputs, **attributes or {})
        return [results] if isinstance(results, Tensor) else list(results)
    if not capture or capture.approach.will_run:
        raise Error(f"the custom op {name} is C++ for Graphcore's stack; give it a torch function with standInFor")
    capture.left_out.add(name)
    return [example.clone() for example in example_outputs]


def for_loop(count: int, body: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Applies `body` to its own results `count` times, as a loop on the device if every trip is the same ops."""
    values = list(inputs)
    capture = active()
    if capture and (results := loops.rolled(capture, operator.index(count), body, values)) is not None:
        return results
    for _ in range(count):
        values = loops.listed(body(*values))
    return values


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: Sequence[Tensor],
    else_body: Callable[..., Any],
    else_inps: Sequence[Tensor],
) -> list[Tensor]:
    """One of two branches. Each is a program of its own, which a guard picks."""
    return for_loop(1, then_body, then_inps) if condition else for_loop(1, else_body, else_inps)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int = 1) -> Tensor:
    """Every `step`-th of `size` positions from a start that is only known at run time."""
    return tensor.index_select(dim, torch.arange(0, size, step) + start.view(()))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """The tensor with `src` in `size` positions from a start that is only known at run time."""
    return input.index_copy(dim, torch.arange(size) + start.view(()), src)
