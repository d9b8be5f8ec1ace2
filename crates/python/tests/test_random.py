"""Random ops have torch's distributions, and draw from the model's seed."""

import pytest
import torch
from torch.nn import functional as F

from support import close, on_tiles, small

DRAWS = 20_000

# Each with its mean and its standard deviation.
DISTRIBUTIONS = {
    "rand": (lambda x: torch.rand(DRAWS), 0.5, 12**-0.5),
    "randn": (torch.randn_like, 0, 1),
    "uniform": (lambda x: x.clone().uniform_(-1, 3), 1, 4 * 12**-0.5),
    "normal": (lambda x: torch.normal(x, 2.0), 1, 2),
    "normal_": (lambda x: x.clone().normal_(3, 0.5), 3, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x / 5), 0.2, 0.4),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.5),
    "randint": (lambda x: torch.randint(2, 5, (DRAWS,)), 3, (2 / 3) ** 0.5),
    "random_": (lambda x: x.int().random_(2), 0.5, 0.5),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.5),
    "multinomial": (lambda x: torch.multinomial(torch.tensor([1.0, 0, 1]), DRAWS, True), 1, 1),
    "distributions": (lambda x: torch.distributions.Uniform(0.0, 2.0).sample((DRAWS,)), 1, 2 * 12**-0.5),
}


@pytest.mark.parametrize(("draw", "mean", "deviation"), DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_moments(draw, mean, deviation):
    numbers = on_tiles(draw).check(torch.ones(DRAWS)).double()
    close([float(numbers.mean()), float(numbers.std())], [float(mean), float(deviation)], 0.03)


def test_a_seed_repeats_and_calls_differ():
    def two_calls(seed):
        model = on_tiles(lambda: torch.randperm(20), small().randomSeed(seed))
        return [model().tolist(), model().tolist()]

    first, second = two_calls(1)
    assert [first, second] == two_calls(1) != two_calls(2)
    assert first != second and sorted(first) == list(range(20))


def test_stochastic_rounding_differs_from_call_to_call():
    options = small()
    options.Precision.enableStochasticRounding(True)
    model = on_tiles(torch.Tensor.half, options)
    x = torch.full((200,), 1 + 2.0**-11)
    assert not model(x).equal(model(x))


def test_a_branch_may_depend_on_a_random_number():
    model = on_tiles(lambda x: x + 1 if torch.rand(()) < 0.5 else x - 1)
    assert {int(model(torch.zeros(()))) for _ in range(20)} == {-1, 1}
    assert model.compilations == 2
