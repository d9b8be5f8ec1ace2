"""Plots zellige's cycles against measured ones, and prints the errors and what a constant index gains.

The table is a CSV with the columns op, source_rows, features, output_rows and cycles.
"""

import argparse
import csv
from tempfile import TemporaryDirectory

import numpy as np
from compare import last_json
from matplotlib import pyplot

VARIANTS = {"the library's plans": ["--plan=poplibs"], "the best plans": [], "a constant index": ["--const=index"]}


def modelled(zellige: str, row: dict[str, str], inputs: str) -> list[int]:
    sources, outputs = int(row["source_rows"]), int(row["output_rows"])
    command = [zellige, "op", row["op"], inputs, "--set=dim=0", "--target=bow", "--json"]
    limit, entries = sources, outputs
    if row["op"] == "scatter":
        limit, entries = outputs, sources
        command.append(f"--set=dim_size={outputs}")
    index = np.random.default_rng(1).integers(0, limit, entries)
    np.savez(inputs, src=np.ones((sources, int(row["features"])), np.float32), index=index)
    return [last_json(command + flags)["cycles"] for flags in VARIANTS.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("zellige", "table", "picture"):
        parser.add_argument(name)
    options = parser.parse_args()
    with open(options.table, encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.4), sharex=True, sharey=True, layout="constrained")
    for op, panel in zip(("scatter", "index_select"), panels):
        own = [row for row in rows if row["op"] == op]
        measured = np.array([int(row["cycles"]) for row in own])
        with TemporaryDirectory() as folder:
            cycles = np.array([modelled(options.zellige, row, f"{folder}/inputs.npz") for row in own]).T
        median, high = np.percentile(np.abs(cycles[0] / measured - 1), [50, 90])
        gains = dict(zip(VARIANTS, np.exp(np.log(measured / cycles).mean(axis=1)).round(2).tolist()))
        print(f"{op}: median error {median:.1%}, 90th percentile {high:.1%}, measured / modelled with {gains}")
        panel.loglog([1e3, 3e5], [1e3, 3e5], color="grey", linewidth=1)
        panel.loglog(measured, cycles[0], ".", markersize=4)
        panel.set(title=op, xlabel="measured cycles on a Bow IPU", ylabel="modelled cycles, --plan poplibs")
    figure.savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()
