"""Recurrent layers and `for_loop`, which are loops on the device."""

import json

import pytest
import torch
from torch import nn

import zellige
from support import Net, batches, close, matches, on_tiles, small, trains_alike

RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "tanh": lambda: nn.RNN(3, 4, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


def total(results):
    return sum(each.sin().sum() for each in torch.utils._pytree.tree_leaves(results))


def program_size(model, *args):
    return len(json.loads(model.inspect(*args).json())["steps"])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
@pytest.mark.parametrize("plan", ["best", "poplibs"])
def test_recurrent_layers_train(make, plan):
    net = Net(lambda net, x: total(net.layer(x.view(3, 2, 3))), layer=make())
    trains_alike(net, batches(2), options=small().plan(plan))


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_the_library_multiplies_in_each_step_and_leaves_the_weights_where_they_lie(cell):
    model = on_tiles(cell(64, 128), small().plan("poplibs"))
    x = torch.randn(3, 1, 64)
    model(x)
    profile = json.loads(model.profile(x).json())
    (loop,) = profile["loops"]
    body = profile["steps"][loop["steps"]["start"] : loop["steps"]["end"]]
    names = [step["name"] for step in body]
    assert names.count("matmul") == 2 == [step["name"] for step in profile["steps"]].count("matmul")
    # A copy of a weight would take a cycle for each of its elements.
    assert max(step["cost"]["compute"] for step in body if step["name"] != "matmul") < 3 * 2000


def test_a_layer_that_feeds_itself_has_gradients_of_gradients():
    def body(net, x):
        x = x.view(3, 2, 3).requires_grad_()
        outputs, state = net.layer(x)
        (slope,) = torch.autograd.grad(total(net.layer(outputs, state)), x, create_graph=True)
        return slope.square().sum()

    trains_alike(Net(body, layer=nn.GRU(3, 3)), batches(1))


@pytest.mark.parametrize("batch_first", [False, True], ids=["steps", "sequences"])
def test_masked_rows_stay_out_of_a_recurrent_layer(batch_first):
    masks = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 1]]).bool()
    calls = [(torch.randn(4, 2, 3).masked_fill(~mask[:, None, None], torch.nan), mask) for mask in masks]
    layer = nn.LSTM(3, 4, batch_first=batch_first, bidirectional=True)
    model, *_ = trains_alike(Net(lambda net, x, mask: total(net.layer(x[mask])), layer=layer), calls)
    assert model.compilations == 1


def test_dropout_between_layers_passes_the_check():
    net = Net(lambda net, x: total(net.layer(x)), layer=nn.GRU(3, 4, 2, dropout=0.5))
    zellige.trainingModel(net, zellige.Options().tiles(8)).check(torch.randn(3, 2, 3))


def test_a_longer_sequence_has_no_longer_program():
    net = Net(lambda net, x: total(net.layer(x)), layer=nn.LSTM(3, 4))
    model = zellige.trainingModel(net, zellige.Options().tiles(8))
    short, long = (program_size(model, torch.empty(steps, 2, 3, device="meta")) for steps in (100, 1000))
    assert long <= 1.1 * short


def test_a_loop_that_is_recorded_again_is_not_compiled_again():
    layer, numbers = nn.GRU(3, 4), iter(range(3))
    model = on_tiles(lambda x: (layer(x)[0], next(numbers))[0])
    for x in torch.randn(2, 3, 2, 3):
        close(model(x), layer(x)[0])
    assert (model.recordings, model.compilations) == (2, 1)


def test_for_loop_does_not_grow_with_its_count():
    def repeated(count):
        return lambda x, n: zellige.for_loop(count, lambda x, n: (x.cos() + x[n], -n), [x, n])

    x, n = torch.randn(4, 3), torch.tensor([1])
    matches(repeated(5), (x, n))
    assert program_size(on_tiles(repeated(3)), x, n) == program_size(on_tiles(repeated(3000)), x, n)


def test_for_loop_checks_an_index_in_each_trip():
    model = on_tiles(lambda x, n: zellige.for_loop(3, lambda x, n: (x + x[n], n + 1), [x, n]))
    model(torch.randn(3), torch.tensor([0]))
    with pytest.raises(zellige.Error):
        model(torch.randn(3), torch.tensor([1]))


def test_for_loop_has_autograds_gradients():
    def repeated(count):
        def body(net, x):
            shift = net.first(x)
            scale = shift.sigmoid()

            def trip(state, other):
                inner = zellige.for_loop(2, lambda y: (y * scale).sin(), [state])[0]
                return net.inner(inner).tanh() * state.detach() + shift, other.flip(0) * state.amax()

            return total(zellige.for_loop(count, trip, [shift, x]))

        return Net(body, inner=nn.Linear(5, 5)).double()

    x = torch.randn(6, 3).double()
    model, *_ = trains_alike(repeated(3), [(x,), (-x,)], tolerance=1e-9)
    longer = zellige.trainingModel(repeated(30), model.options)
    assert program_size(longer, x) <= 1.1 * program_size(model, x)


def collecting(x):
    seen = []
    zellige.for_loop(3, lambda x: (seen.append(x + 1), seen[-1])[1], [x])
    return seen


def counting(x):
    trips = 0

    def body(x):
        nonlocal trips
        trips += 1
        return x * trips

    return zellige.for_loop(3, body, [x])


UNEVEN = {
    "collects": collecting,
    "counts": counting,
    "grows": lambda x: zellige.for_loop(3, lambda x: torch.cat([x, x]), [x]),
    "reads": lambda x: zellige.for_loop(3, lambda x: x - 1 if x.sum() > 0 else x * 3, [x.abs() / 9]),
    "writes its input": lambda x: zellige.for_loop(3, lambda x: x.add_(1), [x]),
    "writes outside": lambda x: zellige.for_loop(3, lambda y: y + x.mul_(2), [x + 1]),
}


@pytest.mark.parametrize("function", UNEVEN.values(), ids=UNEVEN)
def test_a_loop_whose_trips_differ_is_unrolled(function):
    matches(function, (torch.randn(4),))


def test_each_trip_draws_its_own_numbers():
    on_tiles(lambda x: zellige.for_loop(3, lambda x: x + torch.rand(4), [x])).check(torch.zeros(4))


def test_a_custom_function_in_a_loop_reaches_its_weight():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, x, weight: x + weight)
        backward = staticmethod(lambda _, gradient: (gradient, 2 * gradient.sum(0)))

    def body(net, x):
        weight = net.first.bias.cos()
        return total(zellige.for_loop(3, lambda y: Scaled.apply(y.sin(), weight), [net.first(x)]))

    trains_alike(Net(body), batches(1))
