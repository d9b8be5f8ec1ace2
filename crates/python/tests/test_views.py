"""Views and writes in place, alone and under autograd."""

import pytest
import torch

import zellige
from support import Net, batches, matches, on_tiles, trains_alike

VIEWS = {
    "row": lambda x: x[1],
    "column": lambda x: x[:, -1],
    "range": lambda x: x[1:3, :2],
    "stepped": lambda x: x[::2, 1::2],
    "transposed": lambda x: x.t()[1:],
    "flat": lambda x: x.view(-1)[3:9].view(2, 3),
    "diagonal": lambda x: x.diagonal(1),
    "chunk": lambda x: x.chunk(2)[1],
    "unbound": lambda x: x.unbind(1)[2],
    "data": lambda x: x.data[0],
    "strided": lambda x: x.as_strided((2, 2), (5, 1), 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_reaches_the_input_and_every_other_view(view):
    def function(x):
        earlier = x[:, 1:].t()
        view(x).mul_(3).add_(1)
        return earlier, view(x)

    matches(function, (torch.randn(4, 4),), (torch.randn(4, 4),))


# autograd does not allow a write to one of several views that an op gives.
@pytest.mark.parametrize("name", [name for name in VIEWS if name not in ("chunk", "unbound")])
def test_gradients_pass_through_a_write(name):
    def body(net, x):
        hidden = net.first(x)[:4, :4].clone()
        VIEWS[name](hidden).mul_(3)
        return hidden.sin().sum()

    trains_alike(Net(body), batches(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: torch.cumsum(x[0], 0, out=x[1]),
        lambda x: torch.max(x, 1, out=(torch.empty(4), torch.empty(4, dtype=torch.long))),
        lambda x: x.clone().t_().unsqueeze_(0),
        lambda x: x.index_put_((torch.tensor([0, 0, -1]),), torch.ones(4), accumulate=True),
        lambda x: x.masked_fill_(x > 0, 2).clamp_(min=-0.5).zero_().fill_(3),
        lambda x: x.contiguous().t().contiguous().neg_(),
    ],
)
def test_in_place_and_out_forms(function):
    matches(function, (torch.randn(4, 4),))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("shape", [(1, 4), (3,), (2, 4)])
def test_an_out_that_is_resized_still_shares_its_elements(shape):
    def function(x):
        out = x[0] * 2
        earlier = out.unsqueeze(0)
        torch.add(x.flatten()[: torch.Size(shape).numel()].view(shape), 1, out=out)
        return out.neg_(), earlier

    if shape == (2, 4):
        with pytest.raises(zellige.Error, match="has grown"):
            on_tiles(function)(torch.randn(4, 4))
    else:
        matches(function, (torch.randn(4, 4),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sub_(x[:, :1]),
        lambda x: torch.add(x[:, 2:3], x, out=x),
        lambda x: x[:, 1:].copy_(x[:, :-1]),
        lambda x: x.add_(x.t()),
    ],
)
def test_a_write_that_depends_on_the_order_of_torchs_loops_is_refused(function):
    with pytest.raises(zellige.Error, match="clone"):
        on_tiles(function)(torch.randn(4, 4))


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:, 1].add_(x[:, 0]), lambda x: x[:, :-1].copy_(x[:, 1:]), lambda x: x.mul_(x.view(4, 4))],
)
def test_a_write_may_read_other_elements_of_its_tensor(function):
    matches(function, (torch.randn(4, 4),))


def test_a_flipped_table_on_an_indexed_target():
    def function(x, index):
        return x.flip(0)[index], x.flip(0).index_add(0, index, x)

    for tiles in (1, 4):
        given = torch.randn(9, 3), torch.randint(9, (9,))
        model = on_tiles(function, zellige.Options().target("mk2-indexed").tiles(tiles))
        torch.testing.assert_close(model(*given), function(*given))


def test_an_input_with_gaps_or_of_a_narrow_type_is_written_back():
    matches(lambda x: x.mul_(2).sum(), (torch.randn(6, 4)[::2, 1:],))
    matches(lambda x: x.add_(200), (torch.tensor([1, 100], dtype=torch.uint8),))


def test_a_negative_index_in_a_later_call():
    x = torch.randn(3, 4)
    matches(
        lambda x, index: (x[index], x[index, index]),
        *[(x, torch.tensor(at)) for at in ([1], [-1], [2])],
        compilations=2,
    )


INDICES = [
    (torch.tensor([2, -1, 0]),),
    (slice(None), torch.tensor([[0, 1], [3, 2]])),
    (torch.tensor([0, 2]), slice(1, None), torch.tensor([4, 1])),
    (Ellipsis, None, torch.tensor([1])),
    (torch.tensor([[0], [1]]), torch.tensor([3, 0, 2])),
    (torch.tensor([True, False, True]), slice(None), torch.tensor([1, 3])),
    (torch.arange(12).view(3, 4) % 3 == 0,),
    (1, torch.tensor([0, 3], dtype=torch.int32)),
]


@pytest.mark.parametrize("index", INDICES)
def test_advanced_indexing(index):
    def function(x):
        picked = x[index]
        x[index] = -picked
        return picked

    matches(function, (torch.randn(3, 4, 5),))
