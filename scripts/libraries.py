"""Times one workload in each native library that this Python has, and prints {library: seconds} as JSON.

Usage: libraries.py OP SETTINGS_JSON INPUTS.npz
"""

import json
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

Tensors = dict[str, Any]
Ways = dict[str, Callable[[], Any]]


def with_torch(_: Any, op: str, given: Tensors, settings: dict[str, Any]) -> Ways:
    src = given.get("src", torch.empty(0, 0))
    match op, settings.get("reduce"):
        case "scatter", "sum":
            shape = (int(given["index"].max()) + 1, src.shape[1])
            return {"torch": lambda: torch.zeros(shape).index_add_(0, given["index"], src)}
        case "segment_csr", _:
            bag = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
            return {"torch": partial(bag, torch.arange(len(src)), src, given["ptr"])}
        case "index_select", _:
            return {"torch": partial(torch.index_select, src, 0, given["index"])}
        case "log_softmax", _:
            return {"torch": partial(torch.log_softmax, src, 1)}
    return {}


def with_pyg(pyg: Any, op: str, given: Tensors, settings: dict[str, Any]) -> Ways:
    index = given.get("index")
    size = None if index is None else int(index.max()) + 1
    if op == "scatter":
        return {"PyG": partial(pyg.utils.scatter, given["src"].squeeze(1), index, dim_size=size, **settings)}
    if op == "softmax":
        return {"PyG": partial(pyg.utils.softmax, given["src"], index, given.get("ptr"), size)}
    return {}


def with_torch_scatter(library: Any, op: str, given: Tensors, settings: dict[str, Any]) -> Ways:
    if op == "segment_csr":
        return {"torch_scatter": partial(library.segment_csr, given["src"], given["ptr"])}
    function = getattr(library, "scatter_softmax" if op == "softmax" else op, None)
    if function is None or "index" not in given:
        return {}
    size = int(given["index"].max()) + 1
    return {"torch_scatter": partial(function, given["src"], given["index"], dim_size=size, **settings)}


def with_dgl(dgl: Any, op: str, given: Tensors, _: dict[str, Any]) -> Ways:
    if op == "edge_softmax":
        return {"DGL": partial(dgl.ops.edge_softmax, dgl.graph((*given["edge_index"],)), given["logits"])}
    if op == "segment_csr":
        return {"DGL": partial(dgl.ops.segment_reduce, torch.diff(given["ptr"]), given["src"])}
    return {}


def split(points: Any, ptr: Any) -> list[Any]:
    return [cloud.numpy() for cloud in points.split(torch.diff(ptr).tolist())]


def with_torch_cluster(library: Any, op: str, given: Tensors, settings: dict[str, Any]) -> Ways:
    if op == "fps":
        return {"torch_cluster": partial(library.fps, given["src"], ptr=given["ptr"], random_start=False, **settings)}
    if op == "knn":
        batches = {f"batch_{side}": torch.repeat_interleave(torch.diff(given[f"ptr_{side}"])) for side in "xy"}
        return {"torch_cluster": partial(library.knn, given["x"], given["y"], **batches, **settings)}
    return {}


def with_fpsample(library: Any, op: str, given: Tensors, settings: dict[str, Any]) -> Ways:
    if op != "fps":
        return {}
    clouds = split(given["src"], given["ptr"])

    def each_cloud(sample: Callable[..., Any], **options: int) -> None:
        for cloud in clouds:
            sample(cloud, round(len(cloud) * settings["ratio"]), start_idx=0, **options)

    if given["src"].shape[1] > 8:
        return {"fpsample": partial(each_cloud, library.fps_sampling)}
    tree = library.bucket_fps_kdline_sampling
    return {f"fpsample, height {height}": partial(each_cloud, tree, h=height) for height in range(3, 10, 2)}


def with_scipy(_: Any, op: str, given: Tensors, settings: dict[str, Any]) -> Ways:
    if op != "knn":
        return {}
    tree = import_module("scipy.spatial").cKDTree
    searched, queries = (split(given[side], given[f"ptr_{side}"]) for side in "xy")
    return {"SciPy": lambda: [tree(x).query(y, workers=-1, **settings) for x, y in zip(searched, queries)]}


LIBRARIES = {
    "torch": with_torch,
    "torch_geometric": with_pyg,
    "torch_scatter": with_torch_scatter,
    "dgl": with_dgl,
    "torch_cluster": with_torch_cluster,
    "fpsample": with_fpsample,
    "scipy": with_scipy,
}


def median_seconds(way: Callable[[], Any]) -> float:
    warm_up = timeit.timeit(way, number=1)
    if warm_up > 2:
        return warm_up
    repeats = max(3, min(2000, int(0.4 / timeit.timeit(way, number=1))))
    return statistics.median(timeit.repeat(way, number=1, repeat=repeats))


def main(op: str, settings: str, path: str) -> None:
    given = {name: torch.as_tensor(array) for name, array in np.load(path).items()}
    upstream = given.pop("grad_output", None)
    if upstream is not None:
        given["src"].requires_grad_(True)

    def whole(way: Callable[[], Any]) -> Any:
        return torch.autograd.grad(way(), given["src"], upstream)

    ways: Ways = {}
    for name in filter(find_spec, LIBRARIES):
        ways |= LIBRARIES[name](import_module(name), op, given, json.loads(settings))
    timed = {name: way if upstream is None else partial(whole, way) for name, way in ways.items()}
    print(json.dumps({name: median_seconds(way) for name, way in timed.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
