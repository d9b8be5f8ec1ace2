"""Batches of graphs that all have one size, so that one program serves an epoch. The names are PopTorch Geometric's."""

from __future__ import annotations

import copy
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch_geometric.data import Batch

from ._native import Error
from ._options import Options

__all__ = ["FixedSizeDataLoader", "FixedSizeOptions", "FixedSizeStrategy"]

# The nodes or the edges of one type. A graph with one type of each has the type None.
Kind = tuple[str, Any]
Counts = dict[Kind, int]

# Two padding nodes let each padding edge have a length, by which a model may divide.
_SPARE_NODES = 2
# A batch has room for this share of the mean graph for each of its places, so that few run out of places first.
_FILL = 0.9
# How many of the graphs that come next are tried for the room that a batch has left.
_LOOKAHEAD = 64
# How many graphs are looked at to tell what each attribute belongs to.
_SAMPLES = 32


class FixedSizeStrategy(enum.Enum):
    # Each batch takes the next graphs, in order.
    PadToMax = 0
    # Each batch also takes later graphs that fit in the room that is left.
    StreamPack = 1


def _stores(graph: Any) -> Iterator[tuple[Kind, Any]]:
    yield from ((("nodes", store._key), store) for store in graph.node_stores)
    yield from ((("edges", store._key), store) for store in graph.edge_stores if "edge_index" in store)


def _counts(graph: Any) -> Counts:
    return {kind: store.num_nodes if kind[0] == "nodes" else store.num_edges for kind, store in _stores(graph)}


@dataclasses.dataclass
class FixedSizeOptions:
    """The sizes of every batch, with its padding. For `HeteroData`, a size may be a dict by type.

    The last graph of a batch is always padding, and has at least one node of each type.
    """

    num_nodes: int | Mapping[Any, int]
    num_edges: int | Mapping[Any, int] | None = None
    num_graphs: int = 2
    node_pad_value: float | None = None
    edge_pad_value: float | None = None
    graph_pad_value: float | None = None
    pad_graph_defaults: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.num_graphs < 2:
            raise Error(f"num_graphs is {self.num_graphs}, but a batch needs a real graph and one for the padding")

    @classmethod
    def from_dataset(cls, dataset: Any, batch_size: int, sample_limit: int | None = None) -> FixedSizeOptions:
        """Sizes that nearly `batch_size - 1` typical graphs fill, and that the largest graph fits in."""
        counts = [_counts(graph) for graph in itertools.islice(dataset, sample_limit)]
        return cls._sized(counts, batch_size, _FILL)

    @classmethod
    def _sized(cls, counts: list[Counts], batch_size: int, fill: float | None) -> FixedSizeOptions:
        """Without `fill`, any `batch_size - 1` of the graphs fit."""
        if not counts:
            raise Error("the dataset is empty")
        sizes: dict[str, dict[Any, int]] = {"nodes": {}, "edges": {}}
        for kind in counts[0]:
            each = sorted((count[kind] for count in counts), reverse=True)
            typical = math.ceil((fill or 0) * (batch_size - 1) * sum(each) / len(each))
            room = max(typical, each[0]) if fill else sum(each[: batch_size - 1])
            sizes[kind[0]][kind[1]] = room + (_SPARE_NODES if kind[0] == "nodes" else 0)
        nodes, edges = (by_type.get(None, by_type or 0) for by_type in sizes.values())
        return cls(nodes, edges, batch_size)

    def _size(self, kind: Kind) -> int:
        size = self.num_nodes if kind[0] == "nodes" else self.num_edges
        if size is None:
            nodes = [self._size(("nodes", end)) for end in (kind[1] or [None])[::2]]
            return nodes[0] * (nodes[-1] - 1)
        return size[kind[1]] if isinstance(size, Mapping) else size


class _Packer(torch.utils.data.Sampler[list[list[int]]]):
    """Chooses the graphs of each batch, and gives as many batches at a time as one call takes."""

    def __init__(self, counts: list[Counts], room: Counts, places: int, lookahead: int, order: Any, parts: int) -> None:
        for position, count in enumerate(counts):
            for kind, size in count.items():
                if size > room[kind]:
                    raise Error(f"graph {position} has {size} {kind[0]}, and a batch only has room for {room[kind]}")
        self._counts = [[count[kind] for kind in room] for count in counts]
        self._room = list(room.values())
        self._places = places
        self._lookahead = lookahead
        self._order = order
        self._parts = parts
        self._next_epoch: list[list[int]] | None = None

    def _pack(self) -> Iterator[list[int]]:
        coming = iter(self._order)
        passed_over: list[int] = []
        while True:
            batch: list[int] = []
            waiting = iter(passed_over)
            passed_over = []
            left = self._room
            for graph in itertools.chain(waiting, coming):
                after = [room - size for room, size in zip(left, self._counts[graph])]
                if min(after) >= 0:
                    batch.append(graph)
                    left = after
                else:
                    passed_over.append(graph)
                if len(batch) == self._places or len(passed_over) >= self._lookahead:
                    break
            passed_over += waiting
            if not batch:
                return
            yield batch

    def _epoch(self) -> list[list[int]]:
        """It is planned ahead, so that its length is known."""
        if self._next_epoch is None:
            batches = list(self._pack())
            while len(batches) % self._parts:
                fullest = max(batches, key=len)
                batches.append(fullest[(len(fullest) + 1) // 2 :])
                del fullest[(len(fullest) + 1) // 2 :]
            self._next_epoch = batches
        return self._next_epoch

    def __len__(self) -> int:
        return len(self._epoch()) // self._parts

    def __iter__(self) -> Iterator[list[list[int]]]:
        batches = self._epoch()
        self._next_epoch = None
        return (batches[start : start + self._parts] for start in range(0, len(batches), self._parts))


class _Padder(torch.utils.data.Dataset[Any]):
    """Makes the batches that a `_Packer` chooses."""

    def __init__(self, dataset: Any, options: FixedSizeOptions, adds_masks: bool, collation: dict[str, Any]) -> None:
        self._dataset = dataset
        self._options = options
        self._adds_masks = adds_masks
        self._collation = collation
        self._samples = [dataset[position] for position in range(min(len(dataset), _SAMPLES))]
        excluded = collation["exclude_keys"] or ()
        self._owners = {
            (store._key, name): self._owner(store._key, name)
            for store in self._samples[0].stores
            for name, value in store.items()
            if isinstance(value, Tensor) and name not in excluded
        }
        self._empty = self._padding(dict.fromkeys(_counts(self._samples[0]), 0))

    def __len__(self) -> int:
        return len(self._dataset)

    def _owner(self, key: Any, name: str) -> Kind | None:
        """The nodes or edges that an attribute has a row for each of, unless it belongs to the whole graph."""
        owners = [kind for kind, _ in _stores(self._samples[0]) if kind[1] == key]
        shapes = set()
        for graph in self._samples:
            store = next(store for store in graph.stores if store._key == key)
            value = store[name]
            rows = value.shape[graph.__cat_dim__(name, value, store) or 0] if value.dim() else None
            owners = [kind for kind in owners if _counts(graph)[kind] == rows]
            shapes.add(value.shape)
        if not owners and len(shapes) > 1:
            raise Error(f"{name} follows neither the nodes nor the edges, and varies in size; list it in exclude_keys")
        return owners[-1 if "edge" in name else 0] if owners else None

    def _padding(self, counts: Counts) -> Any:
        options = self._options
        values = {"nodes": options.node_pad_value, "edges": options.edge_pad_value, None: options.graph_pad_value}
        graph = copy.copy(self._samples[0])
        for store in graph.stores:
            for name, value in list(store.items()):
                owner = self._owners.get((store._key, name))
                if name in (options.pad_graph_defaults or {}):
                    store[name] = (options.pad_graph_defaults or {})[name]
                elif isinstance(value, Tensor):
                    shape = list(value.shape)
                    if owner:
                        shape[graph.__cat_dim__(name, value, store)] = counts[owner]
                    store[name] = value.new_full(shape, values[owner[0] if owner else None] or 0)
                elif isinstance(value, (int, float, str)):
                    store[name] = counts["nodes", store._key] if name == "num_nodes" else type(value)()
        for (what, key), store in _stores(graph):
            if what == "edges":
                sources, targets = (max(counts["nodes", end], 1) for end in (key or (None,) * 3)[::2])
                ring = torch.arange(counts[what, key], dtype=store.edge_index.dtype)
                store.edge_index = torch.stack([ring % sources, (ring + 1) % targets])
            elif "pos" in store and store.pos.dim() == 2 and options.node_pad_value is None:
                store.pos[:, 0] = torch.arange(len(store.pos))
        return graph

    def _batch(self, positions: list[int]) -> Any:
        options = self._options
        graphs = [self._dataset[position] for position in positions]
        counts = [_counts(graph) for graph in graphs]
        real = {kind: sum(count[kind] for count in counts) for kind in _counts(self._empty)}
        last = self._padding({kind: options._size(kind) - count for kind, count in real.items()})
        empties = [self._empty] * (options.num_graphs - 1 - len(graphs))
        batch = Batch.from_data_list([*graphs, *empties, last], **self._collation)
        if self._adds_masks:
            for kind, store in _stores(batch):
                store[f"{kind[0]}_mask"] = torch.arange(options._size(kind)) < real[kind]
            batch.graphs_mask = torch.arange(options.num_graphs) < len(graphs)
        return batch

    def __getitem__(self, parts: list[list[int]]) -> Any:
        batch, *others = map(self._batch, parts)
        # A call cuts each of its tensors along the first axis.
        for store, *alike in zip(batch.stores, *(other.stores for other in others)) if others else ():
            for name, value in list(store.items()):
                if isinstance(value, Tensor):
                    store[name] = torch.cat([value, *(other[name] for other in alike)])
        for name in ("_slice_dict", "_inc_dict") if others else ():
            setattr(batch, name, tree_map(_joined, getattr(batch, name), *(getattr(other, name) for other in others)))
        return batch


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0]


def _as_it_is(batch: Any) -> Any:
    return batch


class FixedSizeDataLoader(torch.utils.data.DataLoader[Any]):
    """Gives batches of one size, with `nodes_mask`, `edges_mask` and `graphs_mask`. No graph is dropped or cut.

    `batch_size` counts the graph that holds the padding. With `options`, each item is the batches of one call.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        fixed_size_options: FixedSizeOptions | None = None,
        fixed_size_strategy: FixedSizeStrategy = FixedSizeStrategy.PadToMax,
        add_pad_masks: bool = True,
        follow_batch: Sequence[str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        options: Options | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("drop_last", False):
            raise Error("a FixedSizeDataLoader pads its last batch, so drop_last has no use")
        packs = fixed_size_strategy is FixedSizeStrategy.StreamPack
        counts = [_counts(graph) for graph in dataset]
        sizes = fixed_size_options or FixedSizeOptions._sized(counts, batch_size or 2, _FILL if packs else None)
        if batch_size and batch_size > sizes.num_graphs:
            sizes = dataclasses.replace(sizes, num_graphs=batch_size)
        room = {kind: sizes._size(kind) for kind in counts[0]}
        for kind in (kind for kind in room if kind[0] == "nodes"):
            largest = max(count[kind] for count in counts)
            room[kind] -= _SPARE_NODES if packs and largest + _SPARE_NODES <= room[kind] else 1
        positions = range(len(counts))
        choices = (options or Options()).choices.in_job()
        generator = kwargs.get("generator") or choices.shuffler()
        order = torch.utils.data.RandomSampler(positions, generator=generator) if shuffle else positions
        packer = _Packer(counts, room, sizes.num_graphs - 1, _LOOKAHEAD if packs else 1, order, choices.all_parts)
        super().__init__(
            _Padder(dataset, sizes, add_pad_masks, {"follow_batch": follow_batch, "exclude_keys": exclude_keys}),
            batch_size=None,
            sampler=choices.own_shares(packer),
            collate_fn=_as_it_is,
            **kwargs,
        )
        self.fixed_size_options = sizes
