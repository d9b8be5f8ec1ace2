"""Sizes that depend on data keep one program."""

import pytest
import torch
from torch.nn import functional as F
from torch_geometric import utils

import zellige
from support import Net, close, matches, on_tiles, trains_alike

ROWS = 9


def masked_rows(*counts):
    """Calls whose masks keep these numbers of rows. The other rows hold NaN."""
    masks = [torch.randperm(ROWS) < count for count in counts]
    return [(torch.randn(ROWS, 3).masked_fill(~mask.unsqueeze(1), torch.nan), mask) for mask in masks]


def written(y):
    y = y.clone()
    y[:, 1] += 1
    y[1:, 0] = 5
    return y


USES = {
    "returned": lambda y: y,
    "reduced": lambda y: (y.sum(0), y.mean(), y.amax(0), y.var(0), y.prod(), y.argmin(0), (y > -9).all()),
    "softmax": lambda y: y.softmax(0),
    "product": lambda y: (y.t() @ y, y @ y.t()),
    "joined": lambda y: torch.cat([y, torch.ones(2, 3), y]).cumsum(0),
    "reshaped": lambda y: y.reshape(-1).mul(2).view(-1, 3, 1).flatten(1),
    "sorted": lambda y: (y.sort(0), y[:, 0].topk(2), y.median(0)),
    "sliced": lambda y: (y[1:] - y[:-1], y[::2], y[0], y.flip(0)),
    "indexed": lambda y: y[torch.tensor([1, 0, -1])],
    "scattered": lambda y: torch.zeros(2, 3).index_add(0, (y[:, 0] > 0).long(), y),
    "masked_again": lambda y: y[y[:, 0] > 0],
    "nonzero": lambda y: (y > 0).nonzero(),
    "counted": lambda y: torch.arange(y.size(0)) * torch.ones(y.shape[0]) / y.size(0),
    "unique": lambda y: (y > 0).sum(1).unique(return_inverse=True, return_counts=True),
    "written": written,
    "normed": lambda y: F.batch_norm(y, None, None, training=True),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_one_program_serves_any_number_of_rows(use):
    matches(lambda x, mask: use(x[mask]), *masked_rows(5, 3, ROWS, 4))


@pytest.mark.parametrize("counts", [(0, 4, 1), (1, 0, 4), (4, 1, 0)])
def test_no_row_and_one_row_are_not_special(counts):
    matches(lambda x, mask: ((x[mask] * 2).sum(0), torch.cat([x[mask], x[mask]])), *masked_rows(*counts))


def test_a_size_that_reaches_python_is_guarded():
    matches(lambda x, mask: torch.ones(len(x[mask])), *masked_rows(5, 3, 5), compilations=2)
    matches(lambda x, mask: torch.full([1], isinstance(int(x[mask].size(0)), int)), *masked_rows(2, 3), compilations=2)


def test_a_range_whose_bounds_are_tensors():
    def doubled(x, ptr):
        out = torch.zeros_like(x)
        out[ptr[0] : ptr[1]] = 2 * x[ptr[0] : ptr[1]]
        return out, x[: ptr[1]].sum(0)

    calls = [(torch.randn(ROWS, 2), torch.tensor(ptr)) for ptr in ([1, 4], [0, 7], [-4, -1])]
    matches(doubled, *calls)
    matches(lambda x, ptr: x[ptr[0] : ptr[1]].neg_(), *calls, compilations=3)


def test_rows_of_two_masks_meet_in_order():
    def function(x, mask):
        return x[mask] + x.flip(0)[mask.flip(0)]

    matches(function, *masked_rows(4, 6))


def test_an_index_past_the_live_rows_is_refused():
    model = on_tiles(lambda x, mask: x[mask][torch.tensor([3])])
    enough, too_few = masked_rows(5, 3)
    model(*enough)
    with pytest.raises(zellige.Error, match="out of bounds"):
        model(*too_few)


def test_a_dead_index_is_not_checked_and_a_live_one_is():
    model = on_tiles(lambda x, index, mask: x.index_select(0, index[mask]))
    x = torch.arange(3.0)
    close(model(x, torch.tensor([2, 7, 0]), torch.tensor([True, False, True])), x[[2, 0]])
    with pytest.raises(zellige.Error):
        model(x, torch.tensor([2, -1, 0]), torch.tensor([True, True, False]))


def test_dead_rows_give_no_gradient():
    def body(net, x, mask):
        return F.cross_entropy(net.scores(x[mask]), (x[mask, 0] > 0).long())

    model, *_ = trains_alike(Net(body), masked_rows(5, 3, 7))
    assert model.compilations == 1


@pytest.mark.parametrize(
    "function",
    [
        utils.remove_self_loops,
        lambda edges, weight: utils.add_remaining_self_loops(edges, weight, num_nodes=5),
        lambda edges, weight: utils.coalesce(edges, weight, num_nodes=5),
        lambda edges, weight: utils.to_undirected(edges, weight, num_nodes=5),
        lambda edges, weight: utils.subgraph(weight[:5] > 0.3, edges, weight, relabel_nodes=True),
    ],
)
def test_pygs_edge_utilities(function):
    matches(function, *[(torch.randint(5, (2, 30)), torch.rand(30)) for _ in range(3)])
