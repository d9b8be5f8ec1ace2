"""`check`, `profile`, errors, the log, and life in a process."""

import ctypes
import inspect
import json
import multiprocessing
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch_geometric.utils import scatter, softmax

import zellige
from support import Net, close, on_tiles, small

X = torch.linspace(-1, 2, 12).view(4, 3)
INDEX = torch.tensor([0, 2, 0, 2])


def next_line():
    return f"test_reports.py:{inspect.stack()[1].lineno + 1}"


@pytest.fixture
def log(capfd):
    zellige.setLogLevel("TRACE")
    yield lambda: capfd.readouterr().err
    zellige.setLogLevel("OFF")


def test_check_fails_where_the_results_or_the_gradients_differ():
    def is_captured():
        return type(torch.ones(1)[torch.ones(1) > 0]) is not torch.Tensor

    with pytest.raises(zellige.Mismatch, match="result differs"):
        on_tiles(lambda x: x + is_captured()).check(X)
    net = Net(
        lambda net, x: net.loss(x).detach() + (net.last.bias - net.last.bias.detach()).sum() * (1 + is_captured())
    )
    with pytest.raises(zellige.Mismatch, match="new last.bias"):
        zellige.trainingModel(net, small()).check(X)


def test_a_profile_has_module_paths_and_the_users_lines(tmp_path):
    net = Net()
    model = zellige.trainingModel(net, small())
    before = net.first.weight.clone()
    profile = model.profile(X)
    close(net.first.weight, before, 0)
    model(X)
    assert profile.cycles == model.cycleCount() > 0
    profile.save(tmp_path / "model.json")
    ops = json.loads((tmp_path / "model.json").read_text())["ops"]
    products = [op for op in ops if op["label"] == "first"]
    assert {op["name"] for op in products} >= {"addmm", "mm for addmm backward"}
    assert all("support.py" in json.dumps(op) for op in products)
    assert profile._repr_html_().startswith("<iframe")


def test_a_model_that_does_not_fit_is_refused_and_still_inspected():
    model = on_tiles(lambda x: x @ x.T, zellige.Options().tiles(1))
    x = torch.ones(600, 600)
    with pytest.raises(zellige.OutOfMemory):
        model(x)
    assert not model.inspect(x).fits and not model.profile(x).fits


def test_every_missing_op_is_listed_with_its_line():
    def function(x):
        inverse = torch.linalg.pinv(x)
        return torch.special.bessel_j0(inverse)

    with pytest.raises(zellige.Error, match=r"(?s)pinv.* at .*test_reports.py:\d+.*bessel_j0") as refusal:
        on_tiles(function)(X)
    assert f"test_reports.py:{function.__code__.co_firstlineno + 1}" in str(refusal.value)


def test_a_bad_index_names_the_line_on_the_first_call_and_on_later_ones():
    line = next_line()
    model = on_tiles(lambda x, index: x.index_select(0, index))
    for _ in range(2):
        with pytest.raises(zellige.Error, match=line):
            model(X, INDEX + 2)
        model(X, INDEX)


def test_a_write_that_torch_does_not_dispatch_is_refused():
    def function(x):
        result = torch.empty(4)
        (ctypes.c_float * 4).from_address(result.data_ptr())[0] = 1
        return result + 1

    with pytest.raises(zellige.Error, match="without an op"):
        on_tiles(function)(X)


@pytest.mark.parametrize(("function", "fault"), [(torch.sqrt, "NaN"), (lambda x: 1 / (x + 1), "divided by zero")])
def test_floating_point_exceptions(function, fault):
    options = small()
    options.Precision.enableFloatingPointExceptions(True)
    model = on_tiles(lambda x: function(x).masked_fill(x > 3, -torch.inf).softmax(0), options)
    model(X + 2)
    with pytest.raises(zellige.Error, match=fault):
        model(X)


def test_the_rewrites_show_in_the_log(log):
    on_tiles(lambda x, index: scatter(x, index))(X, INDEX)
    text = log()
    assert "Removing zeros output to scatter_add" in text and "Removing index expansion node:" in text


@pytest.mark.parametrize(
    ("function", "whole"), [(softmax, "softmax"), (lambda x, index: scatter(x, index, reduce="mean"), "mean")]
)
def test_pygs_softmax_and_mean_are_kept_whole(log, function, whole):
    close(on_tiles(function)(X, INDEX), function(X, INDEX))
    nodes = [line.lower().partition(" = ")[2] for line in log().rpartition("after the passes")[2].splitlines()]
    assert any(whole in node for node in nodes) and not any(node.startswith(("exp ", "div ")) for node in nodes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dim", [0, 1])
def test_the_gradient_of_pygs_softmax_is_kept_whole_too(log, dtype, dim):
    def slope(x, index):
        return torch.autograd.grad(softmax(x.requires_grad_(), index, dim=dim), x, x.detach().cos())

    x = torch.randn(4, 4, 3).to(dtype)
    close(on_tiles(slope)(x.clone(), INDEX), slope(x, INDEX), 1e-2 if dtype == torch.float16 else 1e-4)
    nodes = [line.partition(" = ")[2] for line in log().rpartition("after the passes")[2].splitlines()]
    assert any(node.startswith("Softmax") for node in nodes)
    assert not any(node.startswith(("Exp ", "Div ")) for node in nodes)


def test_options():
    options = zellige.Options().target("mk1").tiles(4).plan("poplibs").checked(True).enableExecutableCaching("x")
    model = on_tiles(torch.relu, options)
    model(X)
    assert (model.stats.target, model.stats.chips) == ("mk1", 1) and model.stats.tiles_used <= 4
    for wrong in (
        lambda: options.deviceIterations(0),
        lambda: options.noSuchOption,
        lambda: on_tiles(abs, options.target("none")),
    ):
        with pytest.raises(zellige.Error):
            wrong()


def test_a_destroyed_model_compiles_again():
    model = on_tiles(Net(Net.scores))
    before = model(X)
    model.destroy()
    assert not model.isCompiled()
    close(model(X), before, 0)


def test_ctrl_c_stops_a_run_while_other_threads_go_on():
    x = torch.ones(400_000, 1)
    model = on_tiles(lambda x: (x.expand(64, 64) @ x.expand(64, 64)).sum().view(1), small().deviceIterations(len(x)))
    model.compile(x)
    # A shell makes its background jobs ignore the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model(x)
    with pytest.raises(zellige.Error, match="not been called"):
        model.cycleCount()


@pytest.mark.parametrize("method", ["compile", "inspect", "estimate"])
def test_ctrl_c_stops_a_compilation(method):
    def interrupt_while_planning(_signal, _frame):
        if "planning op" in (text := str(compiler)):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt(text)

    layers = torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(600)))
    model, compiler = zellige.inferenceModel(layers), zellige._native.Progress()
    before = signal.signal(signal.SIGALRM, interrupt_while_planning)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt, match="planning op"):
            getattr(model, method)(torch.ones(2, 32, 32, 32))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert zellige.inferenceModel(torch.neg)(torch.ones(1)) == -1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run_a_model():
    model = zellige.inferenceModel(lambda x: x + 1)
    x = torch.ones(1 << 14)
    model(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(int(model(x)[0])))
    child.start()
    child.join(60)
    assert child.exitcode == 2


def test_the_command_starts_without_torch():
    script = "import sys, zellige.__main__ as command; status = command.main(); assert 'torch' not in sys.modules"
    assert "bow" in subprocess.check_output([sys.executable, "-c", script, "targets"], text=True)


def test_a_backward_op_names_its_work_and_the_users_op():
    net = Net(lambda net, x, index: net.scores(x).index_select(0, index).square().sum())
    profile = zellige.trainingModel(net, small()).profile(torch.randn(64, 3), torch.randint(64, (256,)))
    assert "index_add for index_select backward" in [op["name"] for op in json.loads(profile.json())["ops"]]


def test_accumulating_has_the_module_line_and_stage_of_its_weight():
    net = Net()
    zellige.BeginBlock(net.last, "head", ipu_id=1)
    options = small()
    options.Training.gradientAccumulation(3)
    profile = json.loads(zellige.trainingModel(net, options).profile(torch.randn(6, 3)).json())
    (op,) = [op for op in profile["ops"] if op["name"].startswith("accumulate the gradient of f32[2, 5]")]
    assert (op["label"], op["stage"]) == ("last", "stage “head” on chip 1") and "support.py:" in op["source"]
    assert "receive over a link" in [work["name"] for work in profile["work"]]


@pytest.mark.parametrize(
    "read", [lambda x: x.flatten().tolist(), lambda x: x.numpy().flatten(), lambda x: [v.item() for v in x.flatten()]]
)
def test_a_profile_says_where_python_works_on_values(read):
    model = on_tiles(lambda x: x * float(max(read(x))))
    for profile in (model.profile(X), model.inspect(X), zellige.Profile(model.profile(X).json())):
        ((_, source, values),) = profile.host_work
        assert "test_reports.py:" in source and values == X.numel()
        assert "Part of the model runs on the host" in str(profile) and f"12 values at {source}" in str(profile)


def test_a_size_a_branch_or_a_constant_is_not_work_on_the_host():
    def forward(x, index):
        scale = sum(torch.arange(20).tolist())
        return scatter(x, index, dim_size=int(index.max()) + 1) * (scale if x.sum() > 0 else 1)

    profile = on_tiles(forward).profile(X, INDEX)
    assert profile.host_work == [] and "runs on the host" not in str(profile)


def test_two_profiles_side_by_side(tmp_path):
    before, after = (on_tiles(torch.exp, zellige.Options().tiles(n)).profile(torch.randn(4096)) for n in (1, 2))
    before.beside(after).save(tmp_path / "both.html")
    assert f">−{before.cycles - after.cycles:,}<" in (tmp_path / "both.html").read_text()
    assert before.beside(after)._repr_html_().count("<svg") == 2
    with pytest.raises(zellige.Error, match="must end in .html"):
        before.beside(after).save(tmp_path / "both.json")
