"""The inputs of the comparison. All are generated from a seed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, Any]
# A label, an op, its settings, and the arrays that it takes.
Kind = tuple[str, str, dict[str, Any], tuple[str, ...]]

# Rows of src, its columns, and segments.
GRAPHS = {
    "wide": (200_000, 64, 10_000),
    "hubs": (1_000_000, 16, 100_000),
    "flat": (2_000_000, 1, 100_000),
    "citations": (88_648, 8, 19_717),
    "small": (1_300, 32, 600),
}
# Clouds, points in each, coordinates, and the share that fps picks.
CLOUDS = {
    "surface": (1, 36_000, 3, 0.25),
    "batch": (32, 1024, 3, 0.5),
    "scan": (1, 200_000, 3, 0.0625),
    "features": (4, 2048, 32, 0.25),
}
# A higher power of a uniform number crowds the rows into fewer segments.
SKEW = {"hubs": 5, "citations": 2}


class Workload(NamedTuple):
    label: str
    op: str
    settings: dict[str, Any]
    generate: Callable[[np.random.Generator], Arrays]


def graph(name: str, keys: tuple[str, ...], rng: np.random.Generator) -> Arrays:
    rows, columns, segments = GRAPHS[name]
    index = rng.permutation(segments)[(rng.random(rows) ** SKEW.get(name, 1) * segments).astype(np.int64)]
    values = rng.standard_normal((rows, columns), dtype=np.float32)
    forms = {
        "src": values,
        "table": values[:segments],
        "logits": values,
        "grad_output": values[::-1].copy(),
        "index": index,
        "ptr": np.searchsorted(np.sort(index), np.arange(segments + 1)),
        "edge_index": np.array([index[::-1], index]),
    }
    return {key.replace("table", "src"): forms[key] for key in keys}


def clouds(name: str, with_queries: bool, rng: np.random.Generator) -> Arrays:
    count, size, coordinates, _ = CLOUDS[name]
    points = rng.random((count * size, coordinates), dtype=np.float32)
    if name == "surface":
        points -= 0.5
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    ptr = size * np.arange(count + 1)
    if with_queries:
        return {"x": points, "y": points[::4].copy(), "ptr_x": ptr, "ptr_y": ptr // 4}
    return {"src": points, "ptr": ptr}


def matrix(shape: tuple[int, int], rng: np.random.Generator) -> Arrays:
    return {"src": rng.standard_normal(shape, dtype=np.float32)}


def workloads() -> Iterator[Workload]:
    by_index = ("src", "index")
    everywhere: list[Kind] = [
        *((f"scatter {how}", "scatter", {"dim": 0, "reduce": how}, by_index) for how in ("sum", "mean", "max")),
        ("softmax", "softmax", {"dim": 0}, by_index),
    ]
    when_large: list[Kind] = [
        ("scatter mul", "scatter", {"dim": 0, "reduce": "mul"}, by_index),
        *((op, op, {"dim": 0}, by_index) for op in ("scatter_log_softmax", "scatter_logsumexp", "scatter_std")),
        ("softmax and gradient", "softmax", {"dim": 0}, (*by_index, "grad_output")),
        ("softmax by ptr", "softmax", {"dim": 0}, ("src", "ptr")),
        ("segment_csr sum", "segment_csr", {}, ("src", "ptr")),
        ("index_select", "index_select", {}, ("table", "index")),
        ("edge_softmax", "edge_softmax", {}, ("logits", "edge_index")),
    ]
    for label, op, settings, keys in everywhere:
        yield from (Workload(f"{label} / {name}", op, settings, partial(graph, name, keys)) for name in GRAPHS)
    for label, op, settings, inputs in when_large:
        for name in ("wide", "hubs"):
            yield Workload(f"{label} / {name}", op, settings, partial(graph, name, inputs))
    for shape in ((4096, 1000), (200_000, 7)):
        yield Workload(f"log_softmax / {shape[0]} x {shape[1]}", "log_softmax", {}, partial(matrix, shape))
    for name, (*_, ratio) in CLOUDS.items():
        yield Workload(f"fps / {name}", "fps", {"ratio": ratio}, partial(clouds, name, False))
    for name in ("surface", "batch"):
        yield Workload(f"knn / {name}", "knn", {"k": 16}, partial(clouds, name, True))
