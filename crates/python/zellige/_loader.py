"""PopTorch's data loader."""

import enum
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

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
        is_partitioned = kwargs.pop("auto_distributed_partitioning", True)
        for name in ("async_options", "rebatched_worker_size"):
            if kwargs.pop(name, None) is not None:
                _native.log(f"the loader's {name} changes nothing in zellige")
        choices = options.choices.in_job()
        generator = kwargs.setdefault("generator", choices.shuffler())
        self.options = options
        self.combinedBatchSize = None if batch_size is None else batch_size * choices.parts
        drop_last = drop_last and batch_size is not None
        if choices.processes and is_partitioned and batch_size is not None and not isinstance(dataset, IterableDataset):
            # Every process draws the same order, and takes its own rows of each call.
            order = RandomSampler(dataset, generator=generator) if shuffle else range(len(dataset))
            calls = BatchSampler(kwargs.pop("sampler", None) or order, batch_size * choices.all_parts, drop_last=True)
            super().__init__(dataset, batch_sampler=choices.own_shares(calls), num_workers=num_workers, **kwargs)
            return
        super().__init__(
            dataset, self.combinedBatchSize, shuffle, num_workers=num_workers, drop_last=drop_last, **kwargs
        )

    def terminate(self) -> None:
        """Does nothing: torch ends its workers itself."""
