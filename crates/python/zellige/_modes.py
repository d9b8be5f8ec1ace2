"""Which modules are in training mode during a model's calls, under PopTorch's habits.

PopTorch compiles once, so the modes of the first call last. It also wraps a shallow copy of the outermost module. So a
training model and an inference model of one module each have their own `training` there, and share the inner modules.
"""

from typing import Any

import torch

from . import _habits


class Modes:
    """Within a `with`, the modules are in this model's modes. Without PopTorch's habits, they are left alone."""

    def __init__(self, model: Any, trains: bool) -> None:
        self._outermost = model if isinstance(model, torch.nn.Module) else None
        self._trains = trains
        self._kept: list[tuple[torch.nn.Module, bool]] = []
        self._own = self._fitting_mode()
        # What each open `with` has switched.
        self._switched: list[list[torch.nn.Module]] = []

    def _fitting_mode(self) -> list[tuple[torch.nn.Module, bool]]:
        """The outermost module's mode, if it suits the model. One that does not may still be put right on the module."""
        module = self._outermost
        if _habits.follows_poptorch and module is not None and module.training == self._trains:
            return [(module, self._trains)]
        return []

    def note_choice(self) -> None:
        """The user has called the model's `train` or `eval`, which only reaches an inference model's copy."""
        if not self._trains:
            self._own = self._fitting_mode()

    def keep(self) -> None:
        """Makes the present modes last, unless earlier ones do."""
        if _habits.follows_poptorch and not self._kept and self._outermost is not None:
            self._kept = [(module, module.training) for module in self._outermost.modules()]

    def forget(self) -> None:
        self._kept = []

    def __enter__(self) -> None:
        self._switched.append([module for module, mode in self._kept or self._own if module.training != mode])
        _switch(self._switched[-1])

    def __exit__(self, *_exception: object) -> None:
        _switch(self._switched.pop())


def _switch(modules: list[torch.nn.Module]) -> None:
    for module in modules:
        module.training = not module.training
