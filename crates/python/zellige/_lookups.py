"""Which weights have sparse gradients in eager torch, and which of their rows those name.

On the device every gradient is that of the whole weight, and the passes keep it small.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ._loss import history

# The key in the metadata of an autograd node whose gradient is dense only in the recording.
SPARSE = "zellige.sparse"


def _is_sparse(node: Any) -> bool:
    return SPARSE in node.metadata or node.name().startswith("EmbeddingBag") and node._saved_sparse


def sparse_lookups(loss: Tensor) -> dict[Tensor, list[Any]]:
    """For each weight that only sparse lookups use, their nodes in autograd's graph."""
    users = defaultdict(list)
    for node in history(loss):
        for parent, _ in node.next_functions:
            if hasattr(parent, "variable"):
                users[parent.variable].append(node)
    return {weight: nodes for weight, nodes in users.items() if all(map(_is_sparse, nodes))}


def lookup_counts(weight: Tensor, nodes: list[Any]) -> Tensor:
    """How often each row is looked up, other than as padding. It must be asked before the backward pass."""
    counts = []
    # In the order of the backward pass, so that the passes find the gradient's own keys.
    for node in sorted(nodes, key=lambda node: -node._sequence_nr()):
        indices = node._saved_indices.flatten()
        # autograd shows -1, for no padding, as an unsigned number.
        padding = node._saved_padding_idx if node._saved_padding_idx < len(weight) else -1
        counts.append(torch.zeros(len(weight), dtype=torch.float32).index_add(0, indices, (indices != padding).float()))
    return sum(counts[1:], counts[0])
