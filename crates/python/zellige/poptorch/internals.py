"""`poptorch._impl`, which is private, but which libraries on top of PopTorch import."""

import torch

from .. import _api
from .._api import *

__all__ = ["rewrapModelIfNecessary", "unwrapModelIfNecessary"]
__all__ += _api.__all__


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Does nothing: PopTorch changes the classes of a module and its weights, and zellige leaves them as they are."""


rewrapModelIfNecessary = unwrapModelIfNecessary
