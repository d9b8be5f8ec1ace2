"""Times `zellige op` beside the fastest native library on each workload, and prints a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from workloads import Workload, workloads


def last_json(command: list[str], environment: dict[str, str] | None = None) -> Any:
    return json.loads(subprocess.check_output(command, text=True, env=environment).splitlines()[-1])


def fastest_library(pythons: list[str], allocator: str, workload: Workload, inputs: str) -> tuple[float, str] | None:
    arguments = [str(Path(__file__).with_name("libraries.py")), workload.op, json.dumps(workload.settings), inputs]
    # zellige keeps its pages between calls. Without an allocator that does too, a library would time page faults.
    environment = os.environ | {"LD_PRELOAD": allocator}
    timings = (last_json([python, "-W", "ignore", *arguments], environment) for python in pythons)
    return min(((seconds, name) for timing in timings for name, seconds in timing.items()), default=None)


def zellige_seconds(command: list[str], workload: Workload, inputs: str, calls: int) -> float:
    settings = [f"--set={key}={value}" for key, value in workload.settings.items()]
    # DGL's graph is built before it is timed, too.
    constants = ["--const=edge_index"] if workload.op == "edge_softmax" else []
    words = ["op", workload.op, inputs, *settings, *constants, "--check", "--json", f"--repeat={calls}"]
    return float(statistics.median(last_json([command[0], *words, *command[1:]])["run_seconds"][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to zellige.")
    parser.add_argument("zellige", help="a release build")
    parser.add_argument("--python", action="append", help="an interpreter with some of the libraries; repeatable")
    parser.add_argument("--allocator", required=True, type=Path, help="libtcmalloc_minimal.so, for the libraries")
    parser.add_argument("--only", default="", help="take the workloads whose label has this text")
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()

    allocator = str(options.allocator.resolve(strict=True))
    print("| Workload | Fastest library | Its ms | zellige ms | Ratio |\n|---|---|--:|--:|--:|")
    ratios = []
    with TemporaryDirectory() as folder:
        inputs = f"{folder}/inputs.npz"
        for workload in (workload for workload in workloads() if options.only in workload.label):
            np.savez(inputs, **workload.generate(np.random.default_rng(options.seed)))
            fastest = fastest_library(options.python or [sys.executable], allocator, workload, inputs)
            if fastest is None:
                print(f"| {workload.label} | none is installed | | | |")
                continue
            theirs, library = fastest
            ours = zellige_seconds([options.zellige, *flags], workload, inputs, min(2000, 9 + int(0.4 / theirs)))
            ratios.append(theirs / ours)
            print(f"| {workload.label} | {library} | {theirs * 1e3:.3g} | {ours * 1e3:.3g} | {theirs / ours:.2f} |")
    if ratios:
        print(f"| **Geometric mean of {len(ratios)}** | | | | **{statistics.geometric_mean(ratios):.2f}** |")


if __name__ == "__main__":
    main()
