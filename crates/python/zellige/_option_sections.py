"""The parts of `Options`, such as `Training` and `Precision`, and what they share with it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from . import _native
from ._enums import MeanReductionStrategy, ReductionType
from ._native import Error

if TYPE_CHECKING:
    from ._options import Choices, Options


def positive(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise Error(f"{name} is {value!r}, but must be a positive integer")
    return value


class UnknownOption(Error, AttributeError):
    pass


@dataclasses.dataclass(frozen=True)
class Attribute:
    """An option that can be read and assigned, as in PopTorch."""

    # The method that takes its value.
    setter: str
    # It gives `None` for an option that has not been set. One without it changes nothing here, and is only noted.
    read: Callable[[Choices], Any] | None = None
    default: Any = None


class Section:
    """Some methods of `Options`. PopTorch's names that would change nothing here are accepted and logged."""

    _IGNORED: frozenset[str] = frozenset()
    _ATTRIBUTES: ClassVar[dict[str, Attribute]] = {}

    def __init__(self, options: Options) -> None:
        self._options = options

    def _choose(self, **choices: Any) -> Any:
        if self._options._is_frozen:
            raise UnknownOption(
                "a model's options cannot be changed once it is made; change their clone, and make another"
            )
        self._options._choices = dataclasses.replace(self._options.choices, **choices)
        return self

    def _note(self, name: str, value: Any) -> Any:
        _native.log(f"the option {name} changes nothing in zellige")
        return self._choose(notes=tuple((dict(self._options.choices.notes) | {name: value}).items()))

    def toDict(self) -> dict[str, Any]:
        """The options of this section that can be read, by PopTorch's names."""
        choices = self._options.choices
        values = {
            name: each.read(choices) if each.read else dict(choices.notes).get(each.setter, each.default)
            for name, each in self._ATTRIBUTES.items()
        }
        return {name: value for name, value in values.items() if value is not None}

    def exists(self, option: str) -> bool:
        return option in self.toDict()

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    createOrSet = set

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or isinstance(value, Section):
            super().__setattr__(name, value)
        elif name in self._ATTRIBUTES:
            getattr(self, self._ATTRIBUTES[name].setter)(value)
        else:
            raise UnknownOption(f"the option {name} cannot be assigned; call the method that sets it")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._ATTRIBUTES:
            if not self.exists(name):
                raise UnknownOption(f"the option {name} has not been set")
            return self.toDict()[name]
        if name not in self._IGNORED:
            raise UnknownOption(f"zellige does not have the option {name}")
        return lambda *args, **kwargs: self._note(name, next(iter([*args, *kwargs.values()]), True))


class Jit(Section):
    _IGNORED = frozenset({"traceModel"})


class TensorLocationSettings:
    """Where one kind of tensor lies, for `Options.TensorLocations`. Each method returns its object."""

    def __init__(self) -> None:
        # These defaults are PopART's.
        self._values = {
            "onChip": 1,
            "minElementsForOffChip": 2,
            "useReplicatedTensorSharding": 0,
            "minElementsForReplicatedTensorSharding": 8192,
        }

    def _with(self, name: str, value: int) -> TensorLocationSettings:
        if not isinstance(value, int) or value < 0:
            raise Error(f"{name} is given {value!r}")
        self._values[name] = int(value)
        return self

    def toDict(self) -> dict[str, int]:
        return dict(self._values)

    def useOnChipStorage(self, use: bool | None = True) -> TensorLocationSettings:
        """With `False`, the tensors lie in streaming memory."""
        return self._with("onChip", True if use is None else use)

    def minElementsForOffChip(self, min_elements: int) -> TensorLocationSettings:
        return self._with("minElementsForOffChip", min_elements)

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        """Each replica keeps only its share of the tensors."""
        return self._with("useReplicatedTensorSharding", use)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> TensorLocationSettings:
        return self._with("minElementsForReplicatedTensorSharding", min_elements)

    def useIOTilesToLoad(self, use: bool = True) -> TensorLocationSettings:
        _native.log("every tile reaches streaming memory in zellige, so I/O tiles are not used for that")
        return self

    useIOTilesToStore = useIOTilesToLoad


def _least(location: TensorLocationSettings) -> tuple[int | None, int | None]:
    """The fewest elements of a tensor that is off the chip, and of one that is sharded, if any is."""
    if not isinstance(location, TensorLocationSettings):
        raise Error(f"the location is {location!r}, but must be a TensorLocationSettings")
    values = location.toDict()
    return (
        None if values["onChip"] else values["minElementsForOffChip"],
        values["minElementsForReplicatedTensorSharding"] if values["useReplicatedTensorSharding"] else None,
    )


def _never_sharded(location: TensorLocationSettings) -> int | None:
    streamed, sharded = _least(location)
    if sharded is not None:
        raise Error("zellige only shards the optimiser's state over the replicas")
    return streamed


class TensorLocations(Section):
    def numIOTiles(self, num_tiles: int) -> TensorLocations:
        """Sets this many tiles of each chip aside, so that the model cannot use them."""
        self._choose(io_tiles=positive("numIOTiles", num_tiles))
        return self

    def setOptimizerLocation(self, location: TensorLocationSettings) -> TensorLocations:
        streamed, sharded = _least(location)
        self._choose(streamed_optimizer=streamed, sharded_optimizer=sharded)
        return self

    def setWeightLocation(self, location: TensorLocationSettings) -> TensorLocations:
        self._choose(streamed_weights=_never_sharded(location))
        return self

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> TensorLocations:
        self._choose(streamed_gradient_sums=_never_sharded(location))
        return self

    def setActivationLocation(self, location: TensorLocationSettings) -> TensorLocations:
        self._choose(streamed_activations=_never_sharded(location))
        return self


class Training(Section):
    _IGNORED = frozenset({"setConvolutionDithering"})
    _ATTRIBUTES: ClassVar = {
        "gradient_accumulation": Attribute("gradientAccumulation", lambda choices: choices.gradient_accumulation),
        "accumulation_and_replication_reduction_type": Attribute(
            "accumulationAndReplicationReductionType",
            lambda choices: ReductionType.Sum if choices.sums_gradients else ReductionType.Mean,
        ),
        "meanAccumulationAndReplicationReductionStrategy": Attribute(
            "setMeanAccumulationAndReplicationReductionStrategy",
            lambda choices: MeanReductionStrategy["Running" if choices.divides_gradients_early else "Post"],
        ),
    }

    def gradientAccumulation(self, gradient_accumulation: int) -> Training:
        """Updates the weights with the mean gradient of this many parts of a call's batch."""
        self._choose(gradient_accumulation=positive("gradientAccumulation", gradient_accumulation))
        return self

    def setAutomaticLossScaling(self, enabled: bool) -> Training:
        self._choose(automatic_loss_scaling=bool(enabled))
        return self

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Training:
        if reduction_type not in (ReductionType.Mean, ReductionType.Sum):
            raise Error(f"the reduction is {reduction_type!r}, but must be ReductionType.Mean or ReductionType.Sum")
        self._choose(sums_gradients=reduction_type == ReductionType.Sum)
        return self

    def setMeanAccumulationAndReplicationReductionStrategy(self, strategy: MeanReductionStrategy) -> Training:
        """`Running` divides each gradient before it is added, so that a sum in f16 does not overflow."""
        self._choose(divides_gradients_early=strategy == MeanReductionStrategy.Running)
        return self


class Distributed(Section):
    def disable(self) -> Distributed:
        """Runs all the replicas in this process, also within a `torch.distributed` job."""
        self._choose(is_distributed=False)
        return self

    def configureProcessId(self, process_id: int, num_processes: int) -> Distributed:
        if (process_id, num_processes) != (self.processId, self.numProcesses):
            raise Error("the processes of a job are those of torch.distributed; call its init_process_group")
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Distributed:
        return self.configureProcessId(int(os.getenv(var_process_id, "0")), int(os.getenv(var_num_processes, "1")))

    @property
    def processId(self) -> int:
        processes = self._options.choices.in_job().processes
        return processes.rank if processes else 0

    @property
    def numProcesses(self) -> int:
        processes = self._options.choices.in_job().processes
        return processes.count if processes else 1


class Precision(Section):
    _IGNORED = frozenset({"runningStatisticsAlwaysFloat", "halfFloatCasting", "autocastEnabled"})

    def setPartialsType(self, dtype: torch.dtype) -> Precision:
        """The type that a product of f16 matrices keeps its partial sums in."""
        if dtype not in (torch.float16, torch.float32):
            raise Error(f"the partials type is {dtype}, but must be torch.float16 or torch.float32")
        self._choose(half_partials=dtype == torch.float16)
        return self

    def enableStochasticRounding(self, enabled: bool) -> Precision:
        self._choose(stochastic_rounding=bool(enabled))
        return self

    def enableFloatingPointExceptions(self, enabled: bool) -> Precision:
        """Stops a call at the first op that makes a NaN or divides by zero."""
        self._choose(floating_point_exceptions=bool(enabled))
        return self
