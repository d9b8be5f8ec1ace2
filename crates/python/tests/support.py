"""What the tests share."""

import copy

import torch

import zellige


def small():
    """A few tiles compile far sooner than a whole chip."""
    return zellige.Options().tiles(8)


def on_tiles(function, options=None):
    return zellige.inferenceModel(function, options or small())


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def matches(function, *calls, compilations=1):
    """Each call gives what eager torch does, and changes its arguments as eager torch does."""
    model = on_tiles(function)
    for arguments in calls:
        mine, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        close(model(*mine), function(*theirs))
        close(mine, theirs)
    assert model.compilations == compilations


class Net(torch.nn.Module):
    """Two layers, around whatever `body` does with them."""

    def __init__(self, body=None, **parts):
        super().__init__()
        self.first = torch.nn.Linear(3, 5)
        self.last = torch.nn.Linear(5, 2)
        self.body = body or Net.loss
        for name, part in parts.items():
            setattr(self, name, part)

    def scores(self, x):
        return self.last(self.first(x).tanh())

    def loss(self, x):
        return (self.scores(x) - 1).square().mean()

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def eager_step(module, optimizer, *args):
    optimizer.zero_grad()
    loss = module(*args)
    loss.backward()
    optimizer.step()
    return loss.detach()


def trains_alike(
    module, calls, make_optimizer=lambda weights: torch.optim.SGD(weights, 0.1), tolerance=1e-4, options=None
):
    twin = copy.deepcopy(module)
    mine, theirs = make_optimizer(module.parameters()), make_optimizer(twin.parameters())
    model = zellige.trainingModel(module, options or small(), mine)
    for arguments in calls:
        close(model(*arguments), eager_step(twin, theirs, *arguments), tolerance)
    close(module.state_dict(), twin.state_dict(), tolerance)
    return model, mine, theirs


def batches(count=3, rows=6):
    return [(torch.randn(rows, 3),) for _ in range(count)]
