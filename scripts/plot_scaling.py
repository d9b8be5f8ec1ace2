"""Plots the modelled time of a SchNet epoch on 1 to 64 replicas, beside the times that hydronet-gnn reports for QM9.

The molecules are random, with QM9's mean size. Each count of replicas runs one training step.
"""

import argparse

import torch
from matplotlib import pyplot
from torch import Tensor
from torch_geometric.nn import MLP, global_add_pool
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock

import zellige

PUBLISHED_SECONDS = {1: 3.98, 2: 2.26, 4: 1.37, 8: 0.90, 16: 0.72, 32: 0.69, 64: 0.90}
MOLECULES_IN_AN_EPOCH = 133_885
MOLECULES_IN_A_MICRO_BATCH = 64
ATOMS = 18
ELEMENTS = 10
WIDTH = 100
DEPTH = 4
GAUSSIANS = 25
CUTOFF = 6.0


class SchNet(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(ELEMENTS, WIDTH)
        self.basis = GaussianSmearing(0, CUTOFF, GAUSSIANS)
        self.blocks = torch.nn.ModuleList(InteractionBlock(WIDTH, GAUSSIANS, WIDTH, CUTOFF) for _ in range(DEPTH))
        self.head = MLP([WIDTH, WIDTH // 2, 1], norm=None)

    def forward(self, z: Tensor, pos: Tensor, pairs: Tensor, molecule: Tensor, energy: Tensor) -> Tensor:
        edges = pairs.T
        distances = (pos[edges[0]] - pos[edges[1]]).norm(dim=1)
        x = self.embed(z)
        for block in self.blocks:
            x = x + block(x, edges, distances, self.basis(distances))
        return torch.nn.functional.mse_loss(global_add_pool(self.head(x), molecule, len(energy)), energy)


def micro_batch() -> list[Tensor]:
    """Every atom is within the cutoff of all others in its molecule."""
    molecule = torch.arange(MOLECULES_IN_A_MICRO_BATCH).repeat_interleave(ATOMS)
    atoms = len(molecule)
    pairs = (molecule[:, None] == molecule).fill_diagonal_(False).nonzero()
    energy = torch.randn(MOLECULES_IN_A_MICRO_BATCH, 1)
    return [torch.randint(ELEMENTS, (atoms,)), 3 * torch.rand(atoms, 3), pairs, molecule, energy]


def epoch_seconds(replicas: int) -> float:
    torch.manual_seed(0)
    module = SchNet()
    options = zellige.Options().replicationFactor(replicas)
    model = zellige.trainingModel(module, options, torch.optim.Adam(module.parameters()))
    model(*map(torch.cat, zip(*(micro_batch() for _ in range(replicas)))))
    steps = MOLECULES_IN_AN_EPOCH / (replicas * MOLECULES_IN_A_MICRO_BATCH)
    seconds: float = steps * model.stats.chip_seconds
    print(f"{replicas} chips: {model.stats.cycles:,} cycles a step, {seconds:.2f} s an epoch", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    picture = parser.parse_args().picture
    chips = list(PUBLISHED_SECONDS)
    modelled = [epoch_seconds(count) for count in chips]

    figure, panel = pyplot.subplots(figsize=(6.5, 4.2), layout="constrained")
    panel.loglog(chips, list(PUBLISHED_SECONDS.values()), "s-", label="hydronet-gnn, measured, with host time")
    panel.loglog(chips, modelled, "o-", label="zellige, modelled, chips and links only")
    panel.loglog(chips, [modelled[0] / count for count in chips], ":", color="grey", label="perfect scaling")
    panel.set(xlabel="chips", ylabel="seconds for an epoch", title="SchNet on molecules of QM9's size")
    panel.set_xticks(chips, list(map(str, chips)))
    panel.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    panel.legend()
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
