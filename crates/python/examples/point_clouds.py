"""Tells spheres, cubes and cylinders apart with a small PointNet++. The clouds of a batch differ in size."""

import argparse

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn import MLP, PointNetConv, global_max_pool

import zellige

CLOUDS = 12
SHAPES = 3


def surface(shape: int, points: int) -> Tensor:
    pos = torch.randn(points, 3)
    sphere = pos.norm(dim=1)
    cube = pos.abs().amax(1)
    cylinder = torch.maximum(pos[:, :2].norm(dim=1), pos[:, 2].abs())
    surface: Tensor = pos / (sphere, cube, cylinder)[shape].unsqueeze(1)
    return surface


def batch_of_clouds(points: int) -> tuple[Tensor, Tensor, Tensor]:
    """The points, the bounds of the clouds, and their shapes. Every batch has the same number of points in all."""
    shift = torch.randint(points // 4, (CLOUDS // 2,))
    sizes = points + torch.cat([shift, -shift])
    shapes = torch.randint(SHAPES, (CLOUDS,))
    pos = torch.cat([surface(int(shape), int(size)) for shape, size in zip(shapes, sizes)])
    return pos, F.pad(sizes.cumsum(0), (1, 0)), shapes


class PointNet(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = PointNetConv(MLP([3, width, width], norm=None), add_self_loops=False)
        self.mix = MLP([width + 3, width, width], norm=None)
        self.head = MLP([width, width, SHAPES], norm=None)

    def forward(self, pos: Tensor, ptr: Tensor, shapes: Tensor) -> tuple[Tensor, Tensor]:
        batch = torch.bucketize(torch.arange(len(pos)), ptr, right=True) - 1
        centres = zellige.fps(pos, ptr, ratio=0.25)
        pairs = zellige.radius(pos, pos[centres], 0.8, batch, batch[centres], max_num_neighbors=8, batch_size=CLOUDS)
        x = self.conv(None, (pos, pos[centres]), pairs.flip(0))
        x = self.mix(torch.cat([x, pos[centres].abs()], 1))
        scores = self.head(global_max_pool(x, batch[centres], CLOUDS))
        return scores, F.cross_entropy(scores, shapes)


def main(points: int, steps: int) -> tuple[float, int]:
    """Returns the accuracy on the last batches, each of which was new, and how many programs were compiled."""
    torch.manual_seed(0)
    module = PointNet(32)
    step = zellige.trainingModel(module, optimizer=torch.optim.Adam(module.parameters(), lr=0.01))
    right = []
    for number in range(steps):
        pos, ptr, shapes = batch_of_clouds(points)
        scores, loss = step(pos, ptr, shapes)
        right.append(scores.argmax(1) == shapes)
        if number % 20 == 0:
            print(f"step {number}: loss {loss:.3f}, {step.stats.cycles:,} cycles")
    accuracy = float(torch.cat(right[-10:]).float().mean())
    print(f"accuracy {accuracy:.1%}")
    return accuracy, step.compilations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=256, help="in the mean cloud")
    parser.add_argument("--steps", type=int, default=200)
    main(**vars(parser.parse_args()))
