"""Large tables, sparse gradients and their optimisers."""

import copy
import json
from functools import partial

import pytest
import torch
from torch import nn, optim

import zellige
from support import close, eager_step, small, trains_alike


class Pairs(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, heads, tails):
        # A row of `tails` is looked up even where its gradient is 0.
        return (self.table(heads).sin() * self.table(tails).relu()).sum()


def calls(rows=40, count=3):
    return [tuple(torch.randint(rows, (2, 4, 1))) for _ in range(count)]


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.3, initial_accumulator_value=0.2),
    "sparse_adam": partial(optim.SparseAdam, lr=0.1, eps=0.01),
}
TABLES = {
    "embedding": lambda: nn.Embedding(10, 2, sparse=True),
    "padded": lambda: nn.Embedding(10, 2, padding_idx=3, sparse=True),
    "bag": lambda: nn.EmbeddingBag(10, 2, sparse=True),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_sparse_gradients(table, optimizer):
    model, *_ = trains_alike(Pairs(table()), calls(10), optimizer)
    model.check(*calls(10)[0])
    assert model.compilations == 1


def test_adagrad_on_dense_gradients():
    table = nn.Embedding(40, 2, padding_idx=1, scale_grad_by_freq=True)
    trains_alike(Pairs(table), calls(5), partial(zellige.optim.Adagrad, lr=0.1, weight_decay=0.1, maximize=True))


def test_sparse_adam_takes_the_rows_of_every_part():
    net = Pairs(nn.Embedding(10, 2, sparse=True))
    twin = copy.deepcopy(net)
    options = small()
    options.Training.gradientAccumulation(2)
    model = zellige.trainingModel(net, options, OPTIMIZERS["sparse_adam"](net.parameters()))
    theirs = OPTIMIZERS["sparse_adam"](twin.parameters())
    for arguments in calls(10):
        model(*arguments)
        eager_step(lambda *given: twin(*given) / 2, theirs, *arguments)
    close(net.state_dict(), twin.state_dict())


def test_sparse_adam_refuses_a_dense_gradient():
    net = Pairs(nn.Embedding(40, 2))
    with pytest.raises(zellige.Error, match="table.weight is not only used by lookups"):
        zellige.trainingModel(net, small(), optim.SparseAdam(net.parameters()))(*calls()[0])


def step_names(model, *arguments):
    return [step["name"] for step in json.loads(model.inspect(*arguments).json())["steps"]]


def large_pairs(**settings):
    """A table of 4 MiB, and keys of which some repeat."""
    keys = [tuple(each.view(2, 4, 1) * 1000) for each in torch.randint(8, (3, 8))]
    return Pairs(nn.Embedding(1 << 13, 128, padding_idx=1000, **settings)), keys


@pytest.mark.parametrize(("name", "tiles", "states"), [("sgd", 10, 1), ("adagrad", 20, 2), ("sparse_adam", 30, 3)])
def test_a_large_table_is_updated_in_place(name, tiles, states):
    # The table and its optimiser's state take two thirds of the chip.
    net, keys = large_pairs(sparse=True)
    model, *_ = trains_alike(net, keys, OPTIMIZERS[name], options=zellige.Options().tiles(tiles))
    assert step_names(model, *keys[0]).count("put rows") == states
    assert not any("streaming" in measure for measure, _ in model.inspect(*keys[0]).fitting)


@pytest.mark.parametrize("settings", [{"momentum": 0.9}, {"weight_decay": 0.1}], ids=["momentum", "decay"])
def test_a_rule_that_changes_every_row_still_does(settings):
    trains_alike(*large_pairs(), partial(optim.SGD, lr=0.1, **settings), options=zellige.Options().tiles(40))


@pytest.mark.parametrize(("target", "tiles", "steps"), [("bow", 24, 1), ("mk2-indexed", 24, 2), ("mk1", 8, 1)])
def test_both_executors_put_the_same_rows(target, tiles, steps):
    # Many keys take several steps, and the smallest chip keeps the table in streaming memory.
    net, keys = large_pairs()[0], tuple(torch.randint(0, 1 << 13, (2, 256, 1)))
    results = []
    for is_checked in (False, True):
        twin, options = copy.deepcopy(net), zellige.Options().target(target).tiles(tiles).checked(is_checked)
        model, *_ = trains_alike(twin, [keys], options=options)
        results.append((twin.table.weight.detach(), model.stats.cycles))
    close(*results, tolerance=0)
    assert step_names(model, *keys).count("put rows") >= steps
    model.check(*keys)


def test_a_table_that_is_looked_up_twice_has_one_gradient():
    net = Pairs(nn.Embedding(12_000, 32, device="meta"))
    profile = zellige.trainingModel(net, small()).inspect(*calls()[0])
    assert profile.fits and not any("streaming" in measure for measure, _ in profile.fitting)
