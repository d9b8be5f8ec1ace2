"""PopTorch's names and habits."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

import zellige
from support import Net, batches, close, eager_step, on_tiles, small, trains_alike
from zellige import _habits


@pytest.fixture
def poptorch(monkeypatch):
    monkeypatch.setattr(_habits, "follows_poptorch", False)
    zellige.replacePopTorch()
    import poptorch

    return poptorch


def test_a_script_runs_under_graphcores_names(tmp_path):
    (tmp_path / "helper.py").write_text("from poptorch.enums import OutputMode\nimport popart, popdist.poptorch")
    script = tmp_path / "train.py"
    script.write_text("import sys, helper, poptorch\nprint(poptorch.optim.SGD.__name__, sys.argv[1:], __name__)")
    command = [sys.executable, "-m", "zellige.poptorch", script, "--epochs", "2"]
    assert subprocess.check_output(command, text=True) == "SGD ['--epochs', '2'] __main__\n"


def test_a_library_finds_a_supported_chip_and_may_unwrap_a_module(poptorch):
    from poptorch._impl import isRunningOnIpu, rewrapModelIfNecessary, unwrapModelIfNecessary

    options = small().useOfflineIpuTarget(poptorch.ipuHardwareVersion())
    assert options.choices == small().choices and not isRunningOnIpu()
    module, x = Net(), torch.randn(4, 3)
    model = poptorch.inferenceModel(module, options)
    for change in (unwrapModelIfNecessary, rewrapModelIfNecessary):
        change(module)
        close(model(x), module(x))
    assert model.recordings == 1


def test_a_model_keeps_the_mode_that_it_was_compiled_in(poptorch):
    module = torch.nn.Sequential(torch.nn.Dropout(1.0)).eval()
    model, x = on_tiles(module), torch.ones(3)
    model(x)
    module.train()
    assert model(x).equal(x) and module.training
    model.destroy()
    assert not model(x).any()


def test_a_training_and_an_inference_model_of_one_module_have_their_own_modes(poptorch):
    module, x = Net(lambda net, x: net.loss(x) if net.training else net.scores(x)), torch.randn(4, 3)
    trainer, told, late = poptorch.trainingModel(module, small()), on_tiles(module), on_tiles(module)
    trainer.train()
    told.eval()
    wrapped_in_eval = on_tiles(module)
    cycles = trainer.estimate(x).cycles
    assert trainer(x).shape == () and trainer.stats.cycles == cycles and not module.training
    assert late(x).shape == (4, 2)
    module.train()
    assert told(x).shape == wrapped_in_eval(x).shape == late(x).shape == (4, 2) and module.training
    assert late.estimate(x).cycles == late.stats.cycles
    wrapped_in_eval.destroy()
    assert wrapped_in_eval.train()(x).shape == ()


def test_hooks_that_forward_adds_do_not_pile_up(poptorch):
    def body(net, x):
        net.first.register_forward_hook(lambda _layer, _x, y: 2 * y)
        return net.first(x)

    model, x = on_tiles(Net(body), small().deviceIterations(2)), torch.randn(4, 3)
    close([model(x), model(x)], [2 * model.first(x)] * 2)
    assert model.recordings == 1


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("kind", ["dict", "Data"])
def test_what_forward_puts_in_an_argument_is_only_seen_in_the_result(poptorch, kind, iterations):
    make = dict if kind == "dict" else pytest.importorskip("torch_geometric.data").Data

    def body(net, fields):
        fields["x"] = net.first(fields["x"])
        fields["seen"].add_(1)
        return fields

    model = on_tiles(Net(body), small().deviceIterations(iterations))
    for call, name in [(model, "a"), (model.check, "a"), (model, "b")]:
        x, y = torch.randn(4, 3), torch.randn(4)
        given = make(x=x, y=y, seen=torch.zeros(4), name=name)
        result = call(given)
        assert given["x"] is x and given["seen"].all() and result["name"] == name
        close([result["x"], result["y"]], [model.first(x), y])
    assert model.compilations == 1


def test_tensors_are_on_the_ipu_and_an_index_may_be_narrow(poptorch):
    def function(x, index):
        return (x + torch.ones(2, device=x.device).to("ipu")).gather(0, index), x.device.type

    result, device = on_tiles(function).check(torch.arange(2.0), torch.tensor([1], dtype=torch.int32))
    assert result.tolist() == [2] and device == "ipu"


def test_a_new_optimiser_goes_on_from_the_old_ones_state(poptorch):
    module, calls = Net(), batches()
    model, _, theirs = trains_alike(module, calls, lambda weights: poptorch.optim.Adam(weights, 0.1))
    model.setOptimizer(optimizer := poptorch.optim.Adam(module.parameters(), 0.1))
    model(*calls[0])
    assert [state["step"] for state in optimizer.state.values()] == [len(calls) + 1] * len(theirs.state)


def test_a_loss_need_not_be_returned_and_f16_weights_have_no_copy(poptorch):
    def body(net, x):
        scores = net.scores(x)
        F.mse_loss(scores, torch.ones_like(scores))
        return scores

    module = Net(body).half()
    before, optimizer = module.last.bias.clone(), poptorch.optim.Adam(module.parameters(), 0.1)
    poptorch.trainingModel(module, small(), optimizer)(torch.randn(4, 3).half())
    assert not module.last.bias.equal(before)
    assert set(optimizer.state[module.last.bias]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("loss", [F.nll_loss, torch.nn.CrossEntropyLoss(label_smoothing=0.1)])
def test_the_mean_loss_of_no_labels_is_zero(poptorch, loss, dtype):
    module = Net(lambda net, x, y: loss(net.scores(x), y)).to(dtype)
    model, x = poptorch.trainingModel(module, small()), torch.randn(4, 3).to(dtype)
    some = torch.tensor([0, -100, 1, 1])
    expected = module(x, some)
    close(model.check(x, some), expected, 2e-3)
    before = copy.deepcopy(module.state_dict())
    assert model.check(x, torch.full((4,), -100)) == 0
    close(module.state_dict(), before, 0)
    assert model.compilations == 1


def test_the_mean_loss_of_masked_rows_counts_only_those(poptorch):
    def loss(x, y, mask):
        return F.cross_entropy(x[mask], y[mask])

    model, x, y = on_tiles(loss), torch.randn(4, 3), torch.tensor([0, -100, 1, 2])
    close(model(x, y, y < 2), loss(x, y, y < 2))
    assert model(x, y, y > 2) == 0 and model.compilations == 1


def test_options_are_read_back_from_calls_files_and_json(tmp_path):
    (tmp_path / "options").write_text("# four\ndeviceIterations(4)\noutputMode(poptorch.OutputMode.Sum)")
    options = zellige.Options().logDir("logs").loadFromFile(tmp_path / "options")
    options.from_json('{"Training.accumulationAndReplicationReductionType": "ReductionType.Sum"}')
    options._Popart.set("enableStochasticRounding", True).set("outlineThreshold", 2.0)
    assert (options.device_iterations, options.output_mode, options.log_dir) == (4, zellige.OutputMode.Sum, "logs")
    assert options.Training.accumulation_and_replication_reduction_type == zellige.ReductionType.Sum
    assert options.choices.stochastic_rounding and options._Popart.options == {"outlineThreshold": 2.0}
    assert not options.exists("random_seed") and not options.defaultOutputMode()


def test_what_is_not_built_is_refused_with_the_reason():
    x = torch.ones(2)
    refusals = {
        "PopART's option": lambda: small()._Popart.set("enableMagic", True),
        "other channels": lambda: small()._Popart.set("groupNormStridedChannelGrouping", True),
        "rows of its own": lambda: small().inputReplicaGrouping(2, zellige.CommGroupType.Consecutive),
        "no phased": zellige.SerialPhasedExecution,
        "runs on the host": lambda: on_tiles(lambda x: zellige.CPU(torch.sin, "sine")(x))(x),
        "lacks it": lambda: on_tiles(lambda x: zellige.set_available_memory(x, 0.1), small().plan("poplibs"))(x),
        "can only name": lambda: on_tiles(Net(), small().anchorTensor("a", "first/MatMul:0")),
    }
    for cause, attempt in refusals.items():
        with pytest.raises(zellige.Error, match=cause):
            attempt()


@pytest.mark.parametrize("sums", [False, True])
def test_gradients_are_summed_or_divided_early(sums):
    weight = torch.nn.Parameter(torch.zeros(2).half())
    options = small()
    options.Training.gradientAccumulation(4)
    if sums:
        options.Training.accumulationAndReplicationReductionType(zellige.ReductionType.Sum)
    else:
        options.Training.setMeanAccumulationAndReplicationReductionStrategy(zellige.MeanReductionStrategy.Running)
    optimizer = zellige.optim.SGD([weight], lr=2**-15, accum_type=torch.float16)
    x = torch.full((4, 2), 2.0**13 if sums else 2.0**15).half()
    zellige.trainingModel(lambda x: (x * weight).sum(), options, optimizer).check(x)
    assert weight.tolist() == [-1, -1]


def test_adamw_without_bias_correction():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = zellige.optim.AdamW([weight], lr=1, betas=(0.5, 0.99), bias_correction=False)
    zellige.trainingModel(lambda x: (x * weight).sum(), small(), optimizer).check(torch.ones(1))
    close(weight, torch.tensor([-0.5 / 0.1]))


def test_anchored_tensors_and_prints_come_from_each_call(capsys):
    module = Net(lambda net, x: zellige.ipu_print_tensor(net.loss(x), "loss"))
    twin, options = copy.deepcopy(module), small()
    for name in ("Gradient___last.bias", "last.bias", "UpdatedVar___last.bias"):
        options.anchorTensor(name, name)
    model = zellige.trainingModel(module, options)
    for (x,) in batches():
        before = twin.last.bias.clone()
        loss = eager_step(twin, torch.optim.SGD(twin.parameters(), 0.01), x)
        model(x)
        anchored = [model.getAnchoredTensor(name) for name in model.getTensorNames() if name.endswith("last.bias")]
        close(anchored, [before, twin.last.bias.grad, twin.last.bias])
        assert capsys.readouterr().out == f"loss: {loss!r}\nloss_gradient: tensor(1.)\n"


def test_a_custom_op_runs_as_its_stand_in_and_is_planned_without_one():
    model = on_tiles(lambda x: zellige.custom_op([x], "Scale", "test", 1, [x], {"by": 3})[0])
    x = torch.ones(2)
    assert model.estimate(x).assumed == ["Scale"]
    with pytest.raises(zellige.Error, match="standInFor"):
        model(x)
    for function, expected in [(lambda x, by: x * by, 3), (lambda x, by: x + by, 4)]:
        zellige.standInFor("Scale", function)
        assert model(x).tolist() == [expected] * 2


@pytest.mark.parametrize("mode", list(zellige.MatMulSerializationMode)[:3])
def test_the_librarys_plan_serialises_a_product(mode):
    a, b = torch.randn(2, 32, 32)
    model = on_tiles(lambda factor: zellige.serializedMatMul(a, b, mode, factor), small().plan("poplibs"))
    supersteps = []
    for factor in (1, 4):
        close(model(factor), a @ b)
        supersteps.append(model.stats.supersteps)
    assert supersteps[1] > supersteps[0]


def test_the_librarys_plan_keeps_to_a_memory_proportion():
    def peak(share):
        options = zellige.Options().tiles(16).plan("poplibs").setAvailableMemoryProportion({"IPU0": share})
        return on_tiles(torch.mm, options).estimate(*torch.empty(2, 512, 512, device="meta")).peak_tile_bytes

    assert peak(0.1) < peak(0.6)


def test_a_saved_model_goes_on_and_times_are_the_modelled_ones(tmp_path):
    x = torch.randn(4, 3)
    model = zellige.trainingModel(Net(), small().deviceIterations(2))
    model.compileAndExport(tmp_path / "model", x)
    loaded = zellige.load(tmp_path / "model", lambda options: options.enableSyntheticData(True))
    assert loaded(x) == model(x) and model.compilationTime().total_seconds() > 0
    assert model.getLatency()[2] * 2 == pytest.approx(model.stats.chip_seconds + model.stats.transfer_seconds)
    assert loaded.getLatency() == model.getComputeLatency() < model.getLatency()


def test_transfers_overlap_where_the_model_asks_and_has_io_tiles():
    def stats(mode, io_tiles=2, rows=64):
        def forward(x):
            return zellige.set_overlap_for_output(zellige.set_overlap_for_input(x, mode).sin().cos(), mode)

        options = zellige.Options().tiles(4).deviceIterations(8).setExecutionStrategy(zellige.ShardedExecution())
        if io_tiles:
            options.TensorLocations.numIOTiles(io_tiles)
        model, x = zellige.inferenceModel(forward, options), torch.randn(8 * rows, 64)
        model(x)
        assert model.estimate(x).transfer_seconds == model.stats.transfer_seconds
        return model.stats

    modes = zellige.OverlapMode
    plain, hidden = stats(modes.NoOverlap), stats(modes.OverlapDeviceIterationLoop)
    assert hidden.cycles == plain.cycles and plain.chip_seconds > plain.transfer_seconds
    assert hidden.transfer_seconds == pytest.approx(plain.transfer_seconds / 8)
    assert stats(modes.OverlapAccumulationLoop).transfer_seconds == plain.transfer_seconds
    assert stats(modes.OverlapDeviceIterationLoop, io_tiles=0).transfer_seconds == plain.transfer_seconds
    with pytest.raises(zellige.Error, match="1 I/O tiles have"):
        stats(modes.OverlapDeviceIterationLoop, io_tiles=1, rows=1280)


@pytest.mark.parametrize(
    "make", [torch.nn.GELU, torch.nn.SiLU, lambda: torch.nn.LayerNorm(64), lambda: torch.nn.BatchNorm1d(48)]
)
def test_the_library_keeps_no_f32_tensor_for_an_op_on_f16(make):
    layer, x = torch.nn.Sequential(torch.nn.Linear(64, 64), make()).half(), torch.randn(16, 48, 64).half()
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
    model = zellige.trainingModel(lambda x: (layer(x) * x).mean(), small().plan("poplibs").checked(), optimizer)
    model.check(x)
    buffers = {
        each["name"] for step in json.loads(model.inspect(x).json())["steps"] for each in step["live"]["largest"]
    }
    assert any("f16[16, 48, 64]" in name for name in buffers)
    assert not [name for name in buffers if "f32[16, 48, 64]" in name and " in 1 " in name]
