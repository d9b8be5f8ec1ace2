"""The C++ extensions of PyG, where they are installed."""

import pytest
import torch

from support import Net, close, matches, on_tiles, trains_alike

VALUES = torch.tensor([1.0, 3, 2, 4, 5, 6])
PTR = torch.tensor([0, 2, 2, 5, 6])


@pytest.fixture
def scatter():
    return pytest.importorskip("torch_scatter")


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "mul", "softmax", "log_softmax", "logsumexp", "std"])
def test_scatters(scatter, name):
    function = getattr(scatter, f"scatter_{name}")
    index = torch.tensor([0, 1, 0, 1, 1, 3])
    matches(function, (VALUES, index))
    matches(lambda src, index: function(src, index, 1), (torch.randn(2, 6, 3), index))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "mul"])
def test_out_is_changed_in_place(scatter, name):
    given = VALUES, torch.tensor([0, 1, 4, 2, 3, 5]), torch.tensor([10.0, 1, 11, 1, 23, 1])
    matches(lambda src, index, out: getattr(scatter, f"scatter_{name}")(src, index, out=out, dim_size=6), given)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_segments_and_their_gradients(scatter, reduce):
    def body(net, x):
        hidden = net.first(x)
        by_index = scatter.segment_coo(hidden, torch.tensor([0, 0, 2, 2, 2, 3]), reduce=reduce)
        return scatter.gather_csr(by_index * scatter.segment_csr(hidden, PTR, reduce=reduce), PTR).sum()

    trains_alike(Net(body), [(torch.randn(6, 3),)])


def test_torch_cluster():
    cluster = pytest.importorskip("torch_cluster")

    def function(pos, batch):
        within = cluster.radius_graph(pos, 0.5, batch)
        return (
            cluster.fps(pos, batch, 0.3, False),
            cluster.knn_graph(pos, 2, batch),
            (within[0] * 99 + within[1]).sort()[0],
        )

    matches(
        function, *[(torch.rand(20, 3), torch.repeat_interleave(torch.tensor(sizes))) for sizes in ([8, 12], [11, 9])]
    )


def test_pyg_lib():
    ops = pytest.importorskip("pyg_lib").ops
    x, matrices = torch.randn(6, 3), torch.randn(4, 3, 2)
    close(on_tiles(ops.segment_matmul)(x, PTR, matrices), ops.segment_matmul(x, PTR, matrices))
    close(on_tiles(ops.softmax_csr)(x, PTR), ops.softmax_csr(x, PTR))


@pytest.fixture
def sparse_matrix():
    make = pytest.importorskip("torch_sparse").SparseTensor
    return lambda rows, columns, entries: make(row=rows, col=columns, value=entries, sparse_sizes=(5, 6))


POSITIONS = torch.tensor([0, 0, 2, 2, 2, 4]), torch.tensor([1, 5, 0, 2, 3, 4])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_a_sparse_tensor_times_dense_ones(sparse_matrix, reduce):
    def body(net, x):
        hidden = net.first(x)
        matrix = sparse_matrix(*POSITIONS, hidden[:, 0])
        return matrix.matmul(hidden, reduce).sin().sum() + matrix.matmul(torch.stack([x, -x]), reduce).cos().sum()

    trains_alike(Net(body), [(torch.randn(6, 3),)])


@pytest.mark.parametrize("offset", [-2, 0, 3])
def test_a_sparse_tensor_gets_a_diagonal(sparse_matrix, offset):
    matches(lambda *parts: sparse_matrix(*parts).fill_diag(9.0, offset).coo(), (*POSITIONS, VALUES))


def test_a_sparse_tensor_as_an_argument(sparse_matrix):
    matrix = sparse_matrix(*POSITIONS, VALUES)
    x = torch.randn(5, 2)
    close(on_tiles(lambda matrix, x: matrix.t() @ x)(matrix, x), matrix.t() @ x)


@pytest.mark.parametrize(("degree", "is_open"), [(1, True), (2, False), (3, True)])
def test_splines_and_their_gradients(degree, is_open):
    pytest.importorskip("torch_spline_conv")
    conv = pytest.importorskip("torch_geometric.nn").SplineConv(5, 2, 2, [4, 5], is_open, degree)

    def body(net, x):
        hidden = net.first(x)
        return net.conv(hidden, torch.stack(POSITIONS), hidden[:, :2].sigmoid()).sin().sum()

    trains_alike(Net(body, conv=conv), [(torch.randn(6, 3),)])
