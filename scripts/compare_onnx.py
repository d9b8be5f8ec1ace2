"""Exports PyG's GraphSAGE and GCN, and times them in zellige and onnxruntime on a graph with x and edge_index."""

import argparse
import statistics
import time
import timeit
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
from compare import last_json
from torch_geometric.nn.models import GCN, GraphSAGE

CALLS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zellige", help="a release build")
    parser.add_argument("graph", help="an .npz, such as Cora's")
    options = parser.parse_args()
    feed = {name: np.load(options.graph)[name] for name in ("x", "edge_index")}
    feed["x"] = feed["x"].astype(np.float32)

    with TemporaryDirectory() as folder:
        path, inputs = f"{folder}/model.onnx", f"{folder}/inputs.npz"
        np.savez(inputs, **feed)
        for network in (GraphSAGE, GCN):
            model = network(feed["x"].shape[1], hidden_channels=16, num_layers=2, out_channels=7).eval()
            example = tuple(map(torch.as_tensor, feed.values()))
            torch.onnx.export(model, example, path, input_names=list(feed), opset_version=18, dynamo=False)
            run = partial(onnxruntime.InferenceSession(path).run, None, feed)
            theirs = statistics.median(timeit.repeat(run, number=1, repeat=CALLS))
            # Its threads spin for a while after a call.
            time.sleep(1)
            report = last_json([options.zellige, "run", path, inputs, "--check", "--json", f"--repeat={CALLS}"])
            ours = statistics.median(report["run_seconds"])
            print(f"{network.__name__}: onnxruntime {theirs * 1e3:.2f} ms, zellige {ours * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
