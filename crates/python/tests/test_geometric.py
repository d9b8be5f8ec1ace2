"""Fixed-size batches, and a sample of PyG's layers."""

import pytest
import torch
from torch_geometric import utils
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import ClusterData, ClusterLoader
from torch_geometric.nn import GCNConv, SAGEConv, global_mean_pool

import pyg_classes
import zellige
from support import Net, close, on_tiles, small
from zellige import geometric
from zellige.geometric import FixedSizeDataLoader, FixedSizeOptions, FixedSizeStrategy


def graphs(count):
    def graph(number, nodes):
        edges = torch.randint(nodes, (2, 2 * nodes + number % 5))
        return Data(torch.randn(nodes, 3), edges, torch.rand(edges.shape[1]), torch.tensor([number]), name=str(number))

    return [graph(number, int(nodes)) for number, nodes in enumerate(torch.randint(3, 30, (count,)))]


def shapes(batch):
    return tuple(value.shape for store in batch.stores for value in store.values() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("strategy", FixedSizeStrategy)
@pytest.mark.parametrize("workers", [0, 1])
def test_every_graph_comes_once_in_batches_of_one_size(strategy, workers):
    loader = FixedSizeDataLoader(graphs(50), 8, True, fixed_size_strategy=strategy, num_workers=workers)
    count = len(loader)
    batches = list(loader)
    assert len(batches) == count and len({shapes(batch) for batch in batches}) == 1
    assert sorted(torch.cat([batch.y[batch.graphs_mask] for batch in batches]).tolist()) == list(range(50))


@pytest.mark.parametrize("batch_size", [8, 32])
def test_packing_leaves_under_a_tenth_as_padding(batch_size):
    dataset = graphs(600)
    sizes = FixedSizeOptions.from_dataset(dataset, batch_size)
    batches = list(FixedSizeDataLoader(dataset, None, True, sizes, FixedSizeStrategy.StreamPack))
    assert (batches[0].num_nodes, batches[0].num_edges) == (sizes.num_nodes, sizes.num_edges)
    for mask in ("nodes_mask", "edges_mask"):
        assert torch.cat([batch[mask] for batch in batches]).float().mean() > 0.9


@pytest.mark.parametrize("iterations", [1, 2])
def test_padding_changes_no_result_and_an_epoch_has_one_program(iterations):
    def embed(batch):
        return global_mean_pool(conv(batch.x, batch.edge_index, batch.edge_attr), batch.batch)

    conv = GCNConv(3, 2)
    dataset = graphs(20)
    expected = embed(Batch.from_data_list(dataset))
    options = small().deviceIterations(iterations)
    model = on_tiles(embed, options)
    for batch in FixedSizeDataLoader(dataset, 5, fixed_size_strategy=FixedSizeStrategy.StreamPack, options=options):
        close(model(batch)[batch.graphs_mask], expected[batch.y[batch.graphs_mask]])
    assert model.compilations == 1


def test_heterogeneous_graphs():
    def graph(size):
        edges = torch.stack([torch.arange(size), torch.zeros(size).long()])
        return HeteroData(
            {"a": {"x": torch.ones(size, 2)}, "b": {"x": torch.ones(2, 1)}, ("a", "to", "b"): {"edge_index": edges}}
        )

    batches = list(FixedSizeDataLoader([graph(size) for size in range(3, 10)], 3))
    assert len({shapes(batch) for batch in batches}) == 1 and all(batch.validate() for batch in batches)
    assert sum(int(batch["to"].edges_mask.sum()) for batch in batches) == sum(range(3, 10))


def test_an_attributes_owner_is_taken_from_all_the_graphs():
    sizes = [3] * 40 + [5, 6]
    dataset = [Data(torch.ones(nodes, 1), torch.zeros(2, 4).long(), dipole=torch.ones(3)) for nodes in sizes]
    assert {len(batch.dipole) for batch in FixedSizeDataLoader(dataset, batch_size=3)} == {9}


def test_a_graph_that_cannot_fit_is_refused():
    with pytest.raises(zellige.Error, match="only has room for 9"):
        FixedSizeDataLoader(graphs(20), fixed_size_options=FixedSizeOptions(10, 100, 4))


def test_every_class_has_a_call():
    assert pyg_classes.classes() <= pyg_classes.calls().keys()


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "RGCNConv", "HGTConv", "TopKPooling", "MedianAggregation"])
def test_a_sample_of_the_classes_is_static(name):
    assert pyg_classes.examine(*pyg_classes.calls()[name]) == (name, pyg_classes.Verdict.STATIC, "")


@pytest.mark.parametrize("name", ["WLConv", "EdgePooling"])
def test_a_class_that_works_on_values_in_python_is_not_counted_as_on_the_tiles(name):
    assert pyg_classes.examine(*pyg_classes.calls()[name]).verdict is pyg_classes.Verdict.PARTLY_ON_HOST


@pytest.mark.parametrize("convert", [utils.to_torch_coo_tensor, utils.to_torch_csr_tensor])
@pytest.mark.parametrize("layer", [GCNConv, SAGEConv])
@pytest.mark.filterwarnings("ignore")
def test_a_sparse_adjacency(convert, layer):
    conv = layer(3, 2)
    model = on_tiles(conv)
    for _ in range(2):
        given = torch.randn(6, 3), convert(torch.randint(6, (2, 14)), size=6)
        close(model(*given), conv(*given))


def test_an_oversized_graph_is_skipped_or_trimmed_and_the_last_batch_dropped():
    dataset, sizes = graphs(21), FixedSizeOptions(20, 30, 3)
    fitting = [int(graph.y) for graph in dataset if graph.num_nodes < 20 and graph.num_edges <= 30]
    for strategy, drops_last, expected in [("Skip", False, fitting), ("TrimNodesAndEdges", True, [*range(20)])]:
        strategy = geometric.OverSizeStrategy[strategy]
        batches = list(FixedSizeDataLoader(dataset, 3, False, sizes, over_size_strategy=strategy, drop_last=drops_last))
        assert len({shapes(batch) for batch in batches}) == 1 and all(batch.validate() for batch in batches)
        assert torch.cat([batch.y[batch.graphs_mask] for batch in batches]).tolist() == expected


def test_the_stream_packing_sampler_keeps_the_order():
    dataset = graphs(20)
    sampler = geometric.StreamPackingSampler(dataset, 4, max_num_nodes=50)
    batches = list(FixedSizeDataLoader(dataset, 5, False, FixedSizeOptions(51, 200, 5), batch_sampler=sampler))
    assert len(batches) == len(sampler) < 20
    assert torch.cat([batch.y[batch.graphs_mask] for batch in batches]).tolist() == list(range(20))


def test_sampled_and_clustered_batches_have_one_size():
    pytest.importorskip("pyg_lib")
    ring = torch.arange(80)
    data = Data(torch.randn(80, 2), utils.to_undirected(torch.stack([ring, ring.roll(1)])))
    options = small().deviceIterations(2)
    sizes = FixedSizeOptions(12, 12)
    sampled = list(
        geometric.FixedSizeNeighborLoader(data, [2, 2], batch_size=5, fixed_size_options=sizes, options=options)
    )
    close(torch.cat([batch.x.view(2, 12, 2)[:, :5].flatten(0, 1) for batch in sampled]), data.x)
    clusters = ClusterData(data, 8, log=False)
    sizes = FixedSizeOptions.from_loader(ClusterLoader(clusters, batch_size=2), 4)
    clustered = list(geometric.FixedSizeClusterLoader(clusters, sizes, 2, options=options))
    assert sum(int(batch.nodes_mask.sum()) for batch in clustered) == 80
    assert [len({shapes(batch) for batch in batches}) for batches in (sampled, clustered)] == [1, 1]


def test_the_stepper_finds_a_difference():
    module = Net(lambda net, x: (net.scores(x), net.loss(x)))
    stepper = geometric.TrainingStepper(module, options=small(), rtol=1e-4, atol=1e-4)
    stepper.run(2, [torch.randn(4, 3)])
    with pytest.raises(AssertionError):
        stepper.run(1, [torch.randn(4, 3)], [torch.randn(4, 3)])
