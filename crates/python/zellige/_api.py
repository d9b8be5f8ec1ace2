"""The public names."""

from . import optim
from ._annotations import (
    BeginBlock,
    Block,
    NameScope,
    PipelinedExecution,
    ShardedExecution,
    cond,
    dynamic_slice,
    dynamic_update,
    for_loop,
    identity_loss,
    ipuHardwareIsAvailable,
    isRunningOnIpu,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    setLogLevel,
)
from ._errors import Mismatch
from ._loader import DataLoader, DataLoaderMode
from ._model import Model, inferenceModel, trainingModel
from ._native import Error, Outcome, OutOfMemory, Profile, Remedy, Stats, __version__
from ._options import Options, OutputMode, ReductionType
from ._points import fps, knn, nearest, radius

PoplarExecutor = Model

__all__ = [
    "BeginBlock",
    "Block",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Mismatch",
    "Model",
    "NameScope",
    "Options",
    "OutOfMemory",
    "Outcome",
    "OutputMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "Profile",
    "Remedy",
    "ReductionType",
    "ShardedExecution",
    "Stats",
    "__version__",
    "cond",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "isRunningOnIpu",
    "knn",
    "nearest",
    "nop",
    "optim",
    "radius",
    "recomputationCheckpoint",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "trainingModel",
]
