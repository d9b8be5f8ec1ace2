"""`check` finds small errors, and passes what only rounding explains."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GAT

import zellige
from support import Net, on_tiles, small
from zellige._capture.recording import active

ERROR = 1.01


def planted():
    """It is 1 in eager torch."""
    return ERROR if active() else 1.0


class Deep(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(24))
        self.fault = fault

    def forward(self, x):
        for depth, (linear, norm, relu) in enumerate(self.layers):
            weight = linear.weight * 1
            if self.fault == "gradient" and depth == 3:
                weight.register_hook(lambda gradient: gradient * planted())
            x = x + relu(norm(F.linear(x, weight, linear.bias)))
            if self.fault == "buffer" and depth == 20:
                norm.running_mean.data.mul_(planted())
        return x.square().mean()


OPTIMIZERS = [lambda weights: torch.optim.SGD(weights, 1e-3), torch.optim.Adam]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_right_deep_model_passes(make):
    net = Deep()
    model = zellige.trainingModel(net, small(), make(net.parameters()))
    for _ in range(3):
        model.check(torch.randn(32, 16))


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(
    ("fault", "name"),
    [("gradient", "layers.3.0.weight"), ("buffer", "layers.20.1.running_mean"), ("update", "layers.7.0.weight")],
)
def test_an_error_of_one_percent_is_found_and_named(fault, name, make):
    net = Deep(fault)
    optimizer = make(net.parameters())
    weight, before = net.layers[7][0].weight, {}
    if fault == "update":
        optimizer.register_step_pre_hook(lambda *_: before.update(weight=weight.detach().clone()))
        optimizer.register_step_post_hook(lambda *_: weight.data.lerp_(before.pop("weight"), 1 - planted()))
    state = {key: value.clone() for key, value in net.state_dict().items()}
    with pytest.raises(zellige.Mismatch, match=rf"^the new \S*{name} differs"):
        zellige.trainingModel(net, small(), optimizer).check(torch.randn(32, 16))
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert not optimizer.state


def test_arguments_attributes_and_later_parts_are_compared():
    x = torch.randn(4, 3)
    with pytest.raises(zellige.Mismatch, match="the new x"):
        on_tiles(lambda x: x.mul_(planted()).shape[0]).check(x)
    with pytest.raises(zellige.Mismatch, match="kept"):
        on_tiles(Net(lambda net, x: setattr(net, "kept", x * planted()))).check(x)
    with pytest.raises(zellige.Mismatch, match="result"):
        on_tiles(lambda x: torch.where(x > 5, x * planted(), x), small().deviceIterations(2)).check(
            torch.tensor([1.0, 9])
        )


def test_fps_is_compared_with_the_native_evaluator(monkeypatch):
    points = torch.rand(40, 3)
    model = on_tiles(lambda points: zellige.fps(points, [0, 40]))
    model.check(points)
    recorded = zellige._points.natively
    monkeypatch.setattr(zellige._points, "natively", lambda compute: recorded(compute).flip(0))
    with pytest.raises(zellige.Mismatch):
        model.check(points)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean()).sum(),
        lambda x: (x - x.mean(0)).mean(0),
        lambda x: x.softmax(0).sum(0) - 1,
        lambda x: x.round().mode(0),
        lambda x: x.round().kthvalue(100, 0),
        lambda x: (x.round().median(0), x.round().nanmedian(0), x.round().topk(9, 0)),
    ],
)
def test_cancellation_and_ties_are_no_fault(function):
    for _ in range(5):
        on_tiles(function).check(torch.randn(1000, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dropout_accumulation_and_replicas_are_followed(dtype):
    gnn = GAT(8, 8, 2, dropout=0.3, norm="batch_norm", add_self_loops=False).to(dtype)
    options = small().deviceIterations(2).replicationFactor(2)
    options.Training.gradientAccumulation(2)
    optimizer = zellige.optim.AdamW(gnn.parameters(), loss_scaling=4)
    model = zellige.trainingModel(lambda x, edges: gnn(x, edges).float().square().mean(), options, optimizer)
    for _ in range(2):
        model.check(torch.randn(8 * 20, 8).to(dtype), torch.randint(20, (8 * 2, 60)))


@pytest.mark.parametrize("is_stochastic", [False, True])
def test_adam_may_take_either_sign_from_a_gradient_that_is_nearly_zero(is_stochastic):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2000, 128), nn.Tanh(), nn.Linear(128, 10)).half()
    options = zellige.Options().tiles(64)
    options.Precision.enableStochasticRounding(is_stochastic)
    optimizer = torch.optim.Adam(layers.parameters())
    model = zellige.trainingModel(lambda x, y: nn.functional.cross_entropy(layers(x), y), options, optimizer)
    model.check(torch.randn(12, 2000).half(), torch.randint(10, (12,)))
