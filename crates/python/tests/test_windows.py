"""Convolution, pooling and resizing, against eager torch."""

import json
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zellige
from support import close, on_tiles, small, trains_alike


def with_gradients(function):
    def both(*tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            result, *others = results if isinstance(results := function(*tensors), tuple) else [results]
            gradients = torch.autograd.grad(result, tensors, result.detach().cos())
        return result.detach(), others, gradients

    return both


def agrees(function, *tensors, options=None):
    both = with_gradients(function)
    close(on_tiles(both, options)(*tensors), both(*tensors))


def random_convolution(seed):
    draw = random.Random(seed)
    rank, groups, is_transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 5]), draw.random() < 0.4
    channels, filters = (draw.choice([1, 1, 2, 5, 18]) for _ in range(2))

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    kernel, settings = (
        each(1, 1, 2, 3),
        {"stride": each(1, 1, 2, 3), "padding": each(0, 1, 2), "dilation": each(1, 1, 2)},
    )
    x = torch.randn(draw.choice([1, 3]), groups * channels, *each(5, 6, 9))
    weight = torch.randn(groups * filters, channels, *kernel) / 4
    if is_transposed:
        weight = torch.randn(groups * channels, filters, *kernel) / 4
        settings["output_padding"] = [
            draw.randrange(max(pair)) for pair in zip(settings["stride"], settings["dilation"])
        ]
    op = getattr(F, f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d")
    return lambda *tensors: op(*tensors, groups=groups, **settings), x, weight, torch.randn(groups * filters)


@pytest.mark.parametrize("seed", range(16))
def test_convolutions(seed):
    torch.manual_seed(seed)
    agrees(*random_convolution(seed), options=small().plan("poplibs" if seed % 4 == 0 else "best"))


@pytest.mark.parametrize(("filters", "kernel", "stride"), [(1, 3, 1), (2, 5, 2), (6, 1, 1), (20, 3, 2)])
def test_lines_of_several_vectors(filters, kernel, stride):
    def convolve(x, weight):
        return F.conv2d(x, weight, None, stride, kernel // 2, groups=3)

    x, weight = torch.randn(2, 6, 7, 75), torch.randn(3 * filters, 2, kernel, kernel) / 4
    agrees(convolve, x, weight, options=zellige.Options().tiles(2))


def test_an_infinite_source_spoils_only_the_weights_that_meet_it():
    def gradient(x, upstream):
        return torch.nn.grad.conv1d_weight(x, (1, 1, 3), upstream)

    x = torch.ones(1, 1, 9)
    x[0, 0, -1] = torch.inf
    close(on_tiles(gradient)(x, torch.ones(1, 1, 7)), torch.tensor([[[7, 7, torch.inf]]]))


def test_the_library_is_quicker_with_a_fourth_channel():
    def cycles(channels):
        model = on_tiles(nn.Conv2d(channels, 16, 3).half(), small().plan("poplibs"))
        return model.estimate(torch.ones(1, channels, 32, 32).half()).cycles

    assert cycles(3) > 2 * cycles(4)


def test_a_batch_norm_transposes_nothing():
    norm, x = nn.BatchNorm2d(4), torch.randn(6, 4, 8, 8)
    model = zellige.trainingModel(lambda x: norm(x).sin().sum(), small(), torch.optim.SGD(norm.parameters(), 0.1))
    assert "rearrange" not in [step["name"] for step in json.loads(model.inspect(x).json())["steps"]]


POOLS = [
    lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    lambda x: F.max_pool2d(x[0].round(), (2, 3), (1, 2), dilation=(3, 1), ceil_mode=True, return_indices=True),
    lambda x: F.max_pool1d(x.flatten(2), 4, 5),
    lambda x: F.max_pool3d(x, 2, 1, 1),
    lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.avg_pool2d(x, 4, 3, 2, ceil_mode=True, count_include_pad=False),
    lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    lambda x: F.adaptive_avg_pool2d(x, (4, 13)),
    lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    lambda x: F.adaptive_max_pool2d(x.round(), (4, 3), return_indices=True),
    lambda x: F.adaptive_max_pool3d(x, (1, 3, 2), return_indices=True),
    lambda x: F.interpolate(x, scale_factor=(2, 1.5)),
    lambda x: F.interpolate(x, size=(4, 17), mode="bicubic", align_corners=True),
    lambda x: F.interpolate(x, size=(4, 3), mode="bilinear", antialias=True),
]


@pytest.mark.parametrize("function", POOLS)
def test_pools_and_resizing(function):
    agrees(function, torch.randn(2, 3, 9, 10))


def test_a_maximum_of_odd_values():
    def pool(x):
        return F.max_pool2d(x, 3, 1, 1, return_indices=True)

    x = torch.full((1, 2, 4, 5), -torch.inf)
    x[0, 1, 1:3, 1] = torch.nan
    for given in (x, torch.arange(-40, 0).view(1, 2, 4, 5)):
        close(on_tiles(pool)(given), pool(given))


def test_a_batch_whose_size_depends_on_data():
    def function(x, weight):
        return F.max_pool2d(F.conv2d(x[x[:, 0, 0, 0] > 0], weight), 2).sum(0)

    both = with_gradients(function)
    model = on_tiles(both)
    for _ in range(3):
        given = torch.randn(8, 2, 5, 5), torch.randn(3, 2, 2, 2)
        close(model(*given), both(*given))


def test_channels_that_do_not_match_are_refused():
    with pytest.raises((RuntimeError, zellige.Error), match="channel|convolved"):
        on_tiles(F.conv_transpose2d)(torch.ones(1, 3, 4, 4), torch.ones(2, 1, 3, 3))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(*unit(inputs, outputs, 3, stride), nn.ReLU(), *unit(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*unit(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def unit(inputs, outputs, kernel, stride):
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        stem = [*unit(3, 8, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)]
        self.layers = nn.Sequential(*stem, Residual(8, 8, 1), Residual(8, 16, 2), *head)

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


def test_a_small_resnet_trains_as_in_torch():
    trains_alike(ResNet(), [(torch.randn(4, 3, 32, 32), torch.randint(4, (4,))) for _ in range(2)], tolerance=1e-3)
