"""Values at which a careless formula loses digits, a sign or a whole plane."""

import pytest
import torch
from torch.nn import functional as F

import zellige
from support import close, matches, on_tiles


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(dtype):
    exponents = torch.arange(-100, 101, dtype=dtype)
    assert torch.equal(on_tiles(torch.log2)(2**exponents), exponents)
    assert torch.equal(on_tiles(torch.log10)(10 ** exponents[100:110]), exponents[100:110])


def test_a_long_cumsum_does_not_drift():
    x = torch.full((200_000,), 0.1)
    close(on_tiles(lambda x: x.cumsum(0))(x), x.double().cumsum(0).float(), 2e-5)


def test_the_tail_of_erfc_keeps_its_digits():
    x = torch.linspace(-3, 9, 50)
    close(on_tiles(torch.erfc)(x) / x.erfc(), torch.ones(50), 1e-5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8])
def test_shifts_reach_the_last_bit_and_beyond(dtype):
    x, by = (
        torch.cartesian_prod(torch.tensor([-7, -1, 0, 1, 93]), torch.tensor([0, 1, 7, 31, 32, 62, 63, 64])).to(dtype).T
    )
    for shift in (torch.bitwise_left_shift, torch.bitwise_right_shift):
        assert torch.equal(on_tiles(shift)(x, by), shift(x, by))


@pytest.mark.parametrize(
    "function",
    [torch.neg, torch.abs, torch.trunc, torch.round, torch.ceil, lambda x: torch.copysign(torch.ones_like(x), x)],
)
def test_zeros_keep_their_sign(function):
    x = torch.tensor([-0.0, 0.0, -0.25, 0.25])
    assert torch.equal(on_tiles(function)(x).signbit(), function(x).signbit())
    assert torch.equal(on_tiles(torch.signbit)(x), x.signbit())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        lambda x: F.interpolate(x, size=(13, 5), mode="nearest"),
        lambda x: F.interpolate(x, size=(13, 17), mode="bilinear"),
    ],
)
def test_a_nan_only_spoils_the_windows_that_hold_it(function):
    x = torch.rand(1, 2, 7, 9)
    x[0, 0, 3, 3] = torch.nan
    close(on_tiles(function)(x), function(x))


@pytest.mark.parametrize("limits", [{"min": -3}, {"max": -100}, {"max": 300}, {"min": -3, "max": 100}])
@pytest.mark.parametrize("method", ["clamp", "clamp_"])
def test_a_limit_that_bytes_cannot_hold_does_what_this_torch_does(limits, method):
    def clamped(x):
        return getattr(x.clone(), method)(**limits)

    x = torch.tensor([0, 2, 200], dtype=torch.uint8)
    try:
        expected = clamped(x)
    except RuntimeError:
        with pytest.raises((RuntimeError, zellige.Error)):
            on_tiles(clamped)(x)
    else:
        assert torch.equal(on_tiles(clamped)(x), expected)


@pytest.mark.parametrize("size", [0, 2, 9])
def test_nonzero_static_cuts_and_pads(size):
    x = torch.tensor([[0, 1, 0], [2, 0, 3]])
    assert torch.equal(on_tiles(lambda x: x.nonzero_static(size=size))(x), x.nonzero_static(size=size))


def test_a_zero_survives_members_whose_product_overflows():
    def function(x):
        return torch.zeros(2).scatter_reduce(0, torch.zeros(len(x), dtype=torch.long), x, "prod")

    matches(function, (torch.full((300,), 3.0),))


def test_a_factor_of_one_element_is_not_rounded_to_f16():
    matches(lambda x, factor: (x * factor, x * 1e4 / factor), (torch.tensor([0, 0.01]).half(), torch.tensor([100_000])))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_the_sums_and_counts_of_a_mean_of_small_integers_wrap_around(dtype):
    def means(x, index):
        start, counts = x.new_full((5,), 7), torch.zeros(5).index_add(0, index, torch.ones(600))
        own = [start.scatter_reduce(0, index, x, "mean", include_self=flag) for flag in (False, True)]
        return own, x.new_zeros(5).scatter_add(0, index, x) / counts.clamp(min=1)

    x, index = (100 * torch.randint(300, (600,))).to(dtype), torch.tensor([0] * 256 + [1] * 300 + [2] * 40 + [3] * 4)
    matches(means, (x, index))
