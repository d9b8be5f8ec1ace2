"""PopTorch's data loader."""

import enum
from typing import Any

import torch

from . import _native
from ._options import Options


class DataLoaderMode(enum.IntEnum):
    """PopTorch's ways to prefetch. torch's workers do that here, so all give the same batches."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Gives batches that feed one call each: `batch_size` rows for every part of the call."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        *,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        **kwargs: Any,
    ) -> None:
        for name in ("auto_distributed_partitioning", "async_options", "rebatched_worker_size"):
            if kwargs.pop(name, None) is not None:
                _native.log(f"the loader's {name} changes nothing in zellige")
        choices = options.choices
        if choices.random_seed is not None:
            kwargs.setdefault("generator", torch.Generator().manual_seed(choices.random_seed))
        self.options = options
        self.combinedBatchSize = None if batch_size is None else batch_size * choices.parts
        drop_last = drop_last and batch_size is not None
        super().__init__(
            dataset, self.combinedBatchSize, shuffle, num_workers=num_workers, drop_last=drop_last, **kwargs
        )

    def terminate(self) -> None:
        """Does nothing: torch ends its workers itself."""
