"""Runs every class of `torch_geometric.nn` on the tiles beside eager PyG, and prints the page that lists them.

python crates/python/tools/pyg_classes.py > docs/pyg-classes.md
"""

import argparse
import copy
import enum
import inspect
import re
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric import nn
from torch_geometric.data import Data

import zellige

NODES, EDGES, GRAPHS, WIDTH = 30, 90, 3, 6
BATCHES = 3
# Graphs this small need few tiles, which compile sooner.
OPTIONS = zellige.Options().tiles(16)
AB, BA = ("a", "to", "b"), ("b", "to", "a")
# They have no `forward` of their own.
BASES = {"Aggregation", "KGEModel", "MessagePassing"}


class EdgeModel(torch.nn.Module):
    def forward(self, source: Tensor, target: Tensor, attr: Tensor, *_: Any) -> Tensor:
        return torch.cat([source * target, attr], 1)


def mlp(inputs: int, outputs: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(inputs, 7), torch.nn.SiLU(), torch.nn.Linear(7, outputs))


NAMES = vars(nn) | {
    "torch": torch,
    "Data": Data,
    "EdgeModel": EdgeModel,
    "mlp": mlp,
    "NODES": NODES,
    "GRAPHS": GRAPHS,
    "AB": AB,
    "BA": BA,
    "METADATA": (["a", "b"], [AB, BA]),
    "DEGREES": torch.tensor([2, 5, 9, 7, 4, 3]),
    "RING": torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)]),
}


def batch_of_graphs(seed: int) -> dict[str, Any]:
    """Batches have the same sizes in all, and differ in their graphs' sizes, edges, self loops and values."""
    torch.manual_seed(seed)
    sizes = torch.tensor([8, 10, 12]).roll(seed)
    ptr = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    graph_of_edge = torch.randint(GRAPHS, (EDGES,))
    edges = ptr[graph_of_edge] + (torch.rand(2, EDGES) * sizes[graph_of_edge]).long()
    edges[:, 0] = NODES - 1
    x, x0 = torch.randn(2, NODES, WIDTH)
    return {
        "x": x,
        "x0": x0,
        "x_dict": {"a": x.clone(), "b": x0.clone()},
        "pos": torch.rand(NODES, 3),
        "normal": torch.nn.functional.normalize(torch.randn(NODES, 3)),
        "z": torch.randint(1, 9, (NODES,)),
        "kind": torch.randint(2, (NODES,)),
        "chosen": torch.rand(NODES) < 0.5,
        "batch": torch.repeat_interleave(sizes),
        "ptr": ptr,
        "edges": edges,
        "edge_dict": {AB: edges.clone(), BA: edges.flip(0)},
        "target": edges[1].clone(),
        "relation": torch.randint(3, (EDGES,)),
        "weight": torch.rand(EDGES) + 0.5,
        "attr": torch.rand(EDGES, 3),
        "messages": torch.randn(EDGES, WIDTH),
        "dense_x": torch.randn(GRAPHS, 8, WIDTH),
        "dense_adj": (torch.rand(GRAPHS, 8, 8) < 0.4).float(),
        "dense_mask": torch.arange(8) < sizes.unsqueeze(1) - 4,
    }


class Subject(torch.nn.Module):
    """Calls a layer. A weight on its features gives even a layer without any a gradient to pass back."""

    def __init__(self, making: str, arguments: str) -> None:
        super().__init__()
        self.layer = eval(making, NAMES)
        self.call = compile(f"layer({arguments})", making, "eval")
        self.gain = torch.nn.Parameter(torch.linspace(0.7, 1.3, WIDTH))

    def forward(self, given: dict[str, Any]) -> tuple[list[Tensor], Tensor]:
        def scaled(tensor: Tensor) -> Tensor:
            return tensor * self.gain if tensor.is_floating_point() and tensor.shape[-1] == WIDTH else tensor

        result = eval(self.call, NAMES | tree_map_only(Tensor, scaled, given) | {"layer": self.layer})
        results = [leaf for leaf in tree_leaves(tree_map_only(Data, Data.to_dict, result)) if isinstance(leaf, Tensor)]
        terms = (leaf.sin().mean() for leaf in results if leaf.is_floating_point())
        return results, sum(terms, self.gain.square().mean())

    def inputs(self, seed: int) -> dict[str, Any]:
        return {name: value for name, value in batch_of_graphs(seed).items() if name in self.call.co_names}


class Verdict(enum.Enum):
    STATIC = "Static"
    RECOMPILED = "Compiled again for each batch"
    PARTLY_ON_HOST = "Partly on the host"
    REFUSED = "Refused"
    WRONG = "Different from eager PyG"
    UNTRIED = "Not run"


MEANINGS = {
    Verdict.STATIC: "One program serves all batches of one size.",
    Verdict.RECOMPILED: "A size or a branch depends on the data.",
    Verdict.PARTLY_ON_HOST: (
        "Their results are right, but they read a tensor's values into Python and "
        "[work on them there](python.md#work-on-the-host). No cycles count that work."
    ),
}


class Row(NamedTuple):
    name: str
    verdict: Verdict
    reason: str = ""


def reason_of(error: BaseException) -> str:
    return re.sub(r" at \S+:\d+( in \S+)?", "", " ".join(str(error).split()))[:140].replace("|", "/")


def examine(making: str, arguments: str, seed: int = 0) -> Row:
    """Compares inference, and the gradients of training, on batches that differ in all but their size."""
    name = making.partition("(")[0]
    torch.manual_seed(seed)
    try:
        subject = Subject(making, arguments)
        copy.deepcopy(subject)(subject.inputs(seed))[1].backward()
    except Exception as error:  # noqa: BLE001
        return Row(name, Verdict.UNTRIED, reason_of(error))
    models = [zellige.inferenceModel(copy.deepcopy(subject).eval(), OPTIONS), zellige.trainingModel(subject, OPTIONS)]
    try:
        for model in models:
            for step in range(BATCHES):
                model.check(subject.inputs(seed + step))
        has_host_work = any(model.inspect(subject.inputs(seed)).host_work for model in models)
    except zellige.Mismatch as error:
        return Row(name, Verdict.WRONG, reason_of(error))
    except Exception as error:  # noqa: BLE001
        return Row(name, Verdict.REFUSED, reason_of(error))
    if has_host_work:
        return Row(name, Verdict.PARTLY_ON_HOST)
    return Row(name, Verdict.STATIC if all(model.compilations == 1 for model in models) else Verdict.RECOMPILED)


def calls() -> dict[str, tuple[str, str]]:
    lines = Path(__file__).with_name("pyg_calls.txt").read_text().splitlines()
    parts = (line.partition(" | ") for line in lines if not line.startswith("#"))
    return {making.partition("(")[0]: (making, arguments) for making, _, arguments in parts}


def classes() -> set[str]:
    return {
        name for name, value in vars(nn).items() if inspect.isclass(value) and issubclass(value, torch.nn.Module)
    } - BASES


def page(rows: list[Row]) -> str:
    tried = [row for row in rows if row.name in classes() and row.verdict is not Verdict.UNTRIED]
    counts = {verdict: sum(row.verdict is verdict for row in tried) for verdict in Verdict}
    right = counts[Verdict.STATIC] + counts[Verdict.RECOMPILED]
    lines = [
        "# The classes of torch_geometric.nn",
        "",
        (
            f"Of the {len(tried)} modules that run in eager PyG on a CPU, {right} run on the tiles and match it, and "
            f"{counts[Verdict.STATIC]} of those are static. Another {counts[Verdict.PARTLY_ON_HOST]} match it, but run "
            "partly on the host. Some functions are listed too."
        ),
        "",
        (
            f"`crates/python/tools/pyg_classes.py` made this page with torch {torch.__version__} and PyG "
            f"{torch_geometric.__version__}. It compares the results and the gradients of each call in `pyg_calls.txt` on "
            f"{BATCHES} batches of {NODES} nodes, whose largest graphs have one size. Other settings of a class may differ. "
            "A result in [an order that torch leaves open](torch-ops.md#differences) counts as different."
        ),
    ]
    for verdict in Verdict:
        chosen = sorted(row for row in rows if row.verdict is verdict)
        if chosen and verdict in MEANINGS:
            lines += ["", f"## {verdict.value}", "", MEANINGS[verdict], ""]
            lines.append(", ".join(f"`{row.name}`" for row in chosen))
        elif chosen:
            heading = "Why eager PyG does not run it" if verdict is Verdict.UNTRIED else "Reason"
            lines += ["", f"## {verdict.value}", "", f"| Name | {heading} |", "|---|---|"]
            lines += [f"| `{row.name}` | {row.reason} |" for row in chosen]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on names")
    pattern = parser.parse_args().only
    warnings.simplefilter("ignore")
    if unlisted := classes() - calls().keys():
        sys.exit(f"pyg_calls.txt lacks {sorted(unlisted)}")
    rows = []
    for name, call in calls().items():
        if re.search(pattern, name):
            rows.append(examine(*call))
            print(name, rows[-1].verdict.name, rows[-1].reason, file=sys.stderr)
    print(page(rows))


if __name__ == "__main__":
    main()
