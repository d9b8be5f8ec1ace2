"""PopTorch's names that have nothing to do here, and those that zellige refuses."""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

from torch.utils.hooks import RemovableHandle

from . import _native
from ._capture.run import running
from ._native import Error


class RecoverableError(Error):
    """A fault of the hardware that a reset cures. zellige never raises it."""


class UnrecoverableError(Error):
    """A fault of the hardware that lasts. zellige never raises it."""


def createPoptorchError(msg: str) -> Error:
    return Error(msg)


def ipuHardwareVersion() -> int:
    """The version of the default target, which is the chip that a program gets unless it chooses another."""
    return 2


class ICustomArgParser(abc.ABC):
    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[Any]: ...

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Any]) -> Any: ...


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    _native.log(f"zellige finds the tensors in a {arg_data_type.__name__} without a parser")


class CompileHooks:
    """What is called before and after each recording."""

    before: ClassVar[collections.OrderedDict[int, Callable[[], Any]]] = collections.OrderedDict()
    after: ClassVar[collections.OrderedDict[int, Callable[[], Any]]] = collections.OrderedDict()


def _registered(hooks: Any, hook: Callable[[], Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _registered(CompileHooks.before, hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _registered(CompileHooks.after, hook)


class CPU:
    """A layer that PopTorch runs on the host in the middle of a call. Outside a model it is that layer."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._layer = layer_to_call
        self._name = ID

    def __call__(self, *inputs: Any) -> Any:
        if running():
            raise Error(f"no op of a call runs on the host; call {self._name} itself, or between two models")
        return self._layer(*inputs)


def ctc_beam_search_decoder(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise Error("zellige has no beam search on the tiles; return the probabilities, and decode them on the host")


class Phase:
    def __init__(self, *_parts: Any) -> None:
        raise Error(
            "zellige has no phased execution; use ShardedExecution, "
            "and put the weights in streaming memory with TensorLocations.setWeightLocation"
        )


class ParallelPhasedExecution(Phase):
    pass


class SerialPhasedExecution(Phase):
    pass
