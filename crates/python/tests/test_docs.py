"""The examples, and the Python in the docs."""

import re
from pathlib import Path

import pytest

import memory_split
import molecules
import neighbor_sampling
import node_classification
import point_clouds
import segment_softmax

ROOT = Path(__file__).parents[3]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {"__name__": "__main__"})  # noqa: S102


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in [*MANUAL, ROOT / "CHANGELOG.md"]:
        for path, anchor in LINK.findall(page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = {path for path, _ in LINK.findall(MANUAL[0].read_text())}
    assert {f"docs/{page.name}" for page in MANUAL[1:]} <= listed


def test_every_page_with_rust_is_in_the_doc_tests():
    tested = (ROOT / "tests/docs.rs").read_text()
    assert [page.name for page in MANUAL if "```rust" in page.read_text() and page.name not in tested] == []


def test_node_classification():
    assert node_classification.main(nodes=400, epochs=20) > 0.85


def test_molecules():
    losses, compilations = molecules.main(molecules=60, epochs=4)
    assert losses[-1] < losses[0] / 2 and compilations <= 3


def test_neighbor_sampling():
    pytest.importorskip("pyg_lib")
    losses, compilations = neighbor_sampling.main(nodes=600, epochs=3)
    assert losses[-1] < losses[0] / 2 and compilations <= 4


def test_point_clouds():
    accuracy, compilations = point_clouds.main(points=32, steps=60)
    assert accuracy > 0.6 and compilations == 1


def test_memory_split(tmp_path):
    best = memory_split.main(mebibytes=1, tile_counts=[2, 32, 1024], rows=64, folder=tmp_path)
    assert {name: point.target.tiles for name, point in best.items()} == {"dense": 32, "graph": 32, "lookup": 32}
    assert all("Cycles against tiles" in (tmp_path / f"memory-split-{name}.html").read_text() for name in best)


def test_segment_softmax():
    written, built_in = segment_softmax.main(tile_count=16, rows_each=16)
    assert built_in / 4 < written < 4 * built_in
