"""Makes zellige importable under the names of Graphcore's packages."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from . import _annotations, _habits

_POPTORCH_PARTS = "enums ops options poptorch_core _logging _poplar_executor _utils".split()
_GEOMETRIC_PARTS = """cluster_loader collate dataloader fixed_size_options neighbor_loader pyg_cluster_loader pyg_collate
pyg_dataloader stream_packing_sampler types utils""".split()

# The module of zellige's whose names each of Graphcore's gets.
_SOURCES = {
    "poptorch": "zellige",
    **{f"poptorch.{part}": "zellige" for part in _POPTORCH_PARTS},
    "poptorch._impl": "zellige.poptorch.internals",
    "poptorch.optim": "zellige.optim",
    "poptorch.profiling": "zellige.poptorch.profiling",
    "poptorch.testing": "zellige.poptorch.testing",
    "poptorch_geometric": "zellige.geometric",
    **{f"poptorch_geometric.{part}": "zellige.geometric" for part in _GEOMETRIC_PARTS},
    "poptorch_geometric.masker": "zellige.geometric.masker",
    "poptorch_geometric.ops": "zellige.geometric.ops",
    "popart": "zellige.poptorch.popart",
    "popdist": "zellige.poptorch.popdist",
    "popdist.poptorch": "zellige.poptorch.popdist",
}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _SOURCES else None

    def exec_module(self, module: ModuleType) -> None:
        source = import_module(_SOURCES[module.__name__])
        vars(module).update({name: getattr(source, name) for name in source.__all__})
        # A program may use `poptorch.enums` without having imported it.
        for name, part in (name.rpartition(".")[::2] for name in _SOURCES):
            if name == module.__name__:
                import_module(f"{name}.{part}")


def replacePopTorch() -> None:
    """Makes `poptorch`, `poptorch_geometric`, `popart` and `popdist` import zellige, and follows PopTorch's habits."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        for name in [name for name in sys.modules if name in _SOURCES]:
            del sys.modules[name]
        sys.meta_path.insert(0, _Importer())
    ops = {"push_name_scope": _annotations.push_name_scope, "pop_name_scope": _annotations.pop_name_scope}
    vars(torch.ops.poptorch).update(ops, internal_cast=_cast)
    _habits.follows_poptorch = True


def _cast(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return tensor.to({"FLOAT": torch.float32, "FLOAT16": torch.float16, "INT32": torch.int32}[dtype])
