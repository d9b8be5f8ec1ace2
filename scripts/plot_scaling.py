"""Plots the modelled time of a SchNet epoch on 1 to 64 replicas, beside what hydronet-gnn measured on Bows without I/O.

The model has the measured one's sizes and graph. The molecules are random, and each count of replicas is estimated.
"""

import argparse
import math

import torch
from matplotlib import pyplot
from torch import Tensor
from torch_geometric.nn import global_add_pool
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock

import zellige

MEASURED_SECONDS = {1: 3.546, 2: 1.793, 4: 0.915, 8: 0.467, 16: 0.244, 32: 0.136, 64: 0.090}
# An epoch is 25 calls, of which each appears to spend 0.9 ms on the host.
HOST_SECONDS = 25 * 0.9e-3
MOLECULES_IN_AN_EPOCH = 102_400
MICRO_BATCHES_IN_AN_UPDATE = 2
MOLECULES_IN_A_MICRO_BATCH = 32
# A packed micro-batch has room for this many atoms and molecules.
ATOMS = 576
MOST_MOLECULES = 64
NEIGHBOURS = 28
ELEMENTS = 100
WIDTH = 100
DEPTH = 4
GAUSSIANS = 25
CUTOFF = 6.0


class ShiftedSoftplus(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """The measured model spells it out."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.log1p(torch.exp(-torch.abs(x))) + torch.relu(x) - math.log(2)


def neighbours(pos: Tensor, molecule: Tensor) -> tuple[Tensor, Tensor]:
    """Each atom's nearest, found among all pairs, and their distances. A pair that is no edge lies at the cutoff."""
    numbers = torch.arange(ATOMS)
    distances = torch.linalg.vector_norm(pos.unsqueeze(1) - pos, dim=2)
    is_edge = (molecule.unsqueeze(1) == molecule) & (numbers.unsqueeze(1) != numbers) & (distances <= CUTOFF)
    nearest = torch.topk(-torch.where(is_edge, distances, CUTOFF), NEIGHBOURS)
    return torch.stack([nearest.indices.flatten(), numbers.repeat_interleave(NEIGHBOURS)]), -nearest.values.flatten()


class SchNet(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(ELEMENTS, WIDTH)
        self.basis = GaussianSmearing(0, CUTOFF, GAUSSIANS)
        blocks = [InteractionBlock(WIDTH, GAUSSIANS, WIDTH, CUTOFF) for _ in range(DEPTH)]
        for block in blocks:
            block.act = block.mlp[1] = ShiftedSoftplus()
        self.blocks = torch.nn.ModuleList(blocks)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, WIDTH // 2), ShiftedSoftplus(), torch.nn.Linear(WIDTH // 2, 1)
        )

    def forward(self, z: Tensor, pos: Tensor, molecule: Tensor, energy: Tensor) -> Tensor:
        edges, distances = neighbours(pos, molecule)
        x, basis = self.embed(z), self.basis(distances)
        for block in self.blocks:
            x = x + block(x, edges, distances, basis)
        return torch.nn.functional.mse_loss(global_add_pool(self.head(x), molecule, MOST_MOLECULES), energy)


def micro_batch() -> list[Tensor]:
    molecule = torch.arange(ATOMS) * MOLECULES_IN_A_MICRO_BATCH // ATOMS
    return [torch.randint(1, 10, (ATOMS,)).int(), 3 * torch.rand(ATOMS, 3), molecule, torch.randn(MOST_MOLECULES, 1)]


def epoch_seconds(replicas: int, plan: str) -> float:
    torch.manual_seed(0)
    module = SchNet()
    options = zellige.Options().plan(plan).replicationFactor(replicas)
    options.Training.gradientAccumulation(MICRO_BATCHES_IN_AN_UPDATE)
    model = zellige.trainingModel(module, options, torch.optim.Adam(module.parameters()))
    parts = replicas * MICRO_BATCHES_IN_AN_UPDATE
    update = model.estimate(*(torch.cat([tensor] * parts) for tensor in micro_batch())).chip_seconds
    seconds: float = update * MOLECULES_IN_AN_EPOCH / (parts * MOLECULES_IN_A_MICRO_BATCH)
    print(f"{plan}, {replicas} chips: {1e3 * update:.2f} ms an update, {seconds:.3f} s an epoch", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    picture = parser.parse_args().picture
    chips = list(MEASURED_SECONDS)
    measured = [seconds - HOST_SECONDS for seconds in MEASURED_SECONDS.values()]

    figure, panel = pyplot.subplots(figsize=(6.5, 4.2), layout="constrained")
    panel.loglog(chips, measured, "s", markersize=9, fillstyle="none", label="measured on Bows, without the host")
    for plan in ("poplibs", "best"):
        panel.loglog(chips, [epoch_seconds(count, plan) for count in chips], ".-", label=f"modelled, {plan}")
    panel.set(xlabel="chips", ylabel="seconds for an epoch", title="SchNet on 102,400 molecules of QM9's size")
    panel.set_xticks(chips, list(map(str, chips)))
    panel.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    panel.legend()
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
