"""Where a model's state lies: in a pipeline, in streaming memory, or in shares over the replicas."""

import copy

import pytest
import torch
from torch import nn

import zellige
from support import close, small


def off_chip():
    return zellige.TensorLocationSettings().useOnChipStorage(False)


def sharded():
    return zellige.TensorLocationSettings().useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(100)


def trained(make_optimizer, setter=None, location=None, dtype=torch.float32, checked=False):
    """The weights and state after two steps on three replicas, and the figures of a step."""
    torch.manual_seed(0)
    layer, options = nn.Linear(131, 127, dtype=dtype), small().replicationFactor(3).checked(checked)
    options.Training.setAutomaticLossScaling(dtype == torch.float16)
    if setter:
        getattr(options.TensorLocations, setter)(location)
    optimizer = make_optimizer(layer.parameters())
    model = zellige.trainingModel(lambda x: layer(x).square().mean(), options, optimizer)
    for _ in range(2):
        model(x := torch.randn(6, 131, dtype=dtype))
    assert model.estimate(x).cycles == pytest.approx(model.stats.cycles, rel=0.05)
    return (layer.state_dict(), optimizer.state_dict()["state"]), model.stats


@pytest.mark.parametrize("setter", ["setOptimizerLocation", "setWeightLocation", "setAccumulatorLocation"])
def test_streaming_memory_costs_cycles_and_changes_no_result(setter):
    expected, plain = trained(torch.optim.Adam)
    state, stats = trained(torch.optim.Adam, setter, off_chip(), checked=True)
    close(state, expected, 1e-6)
    assert stats.activity.streamed_bytes > 0 == plain.activity.streamed_bytes and stats.cycles > plain.cycles


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", [zellige.optim.AdamW, zellige.optim.LAMB])
def test_a_sharded_optimiser_changes_no_bit(kind, dtype):
    def make(weights):
        return kind(weights, max_grad_norm=0.1 if dtype == torch.float16 else None)

    expected, _ = trained(make, dtype=dtype)
    close(trained(make, "setOptimizerLocation", sharded(), dtype, checked=True)[0], expected, 0)


def test_streaming_and_shards_save_memory_and_shards_streamed_bytes():
    def stats(location):
        layer, options = nn.Linear(512, 512, device="meta"), small().tiles(16).replicationFactor(4)
        options.TensorLocations.setOptimizerLocation(location)
        model = zellige.trainingModel(lambda x: layer(x).sum(), options, torch.optim.Adam(layer.parameters()))
        return model.estimate(torch.empty(8, 512, device="meta"))

    plain = stats(zellige.TensorLocationSettings())
    assert max(stats(sharded()).peak_tile_bytes, stats(off_chip()).peak_tile_bytes) < 0.9 * plain.peak_tile_bytes
    both = stats(sharded().useOnChipStorage(False))
    assert both.activity.streamed_bytes < stats(off_chip()).activity.streamed_bytes / 2


class Tied(nn.Module):
    """Its last stage uses the first one's table."""

    def __init__(self, chips):
        super().__init__()
        self.table = nn.Embedding(4000, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in chips)
        self.chips = chips

    def forward(self, words):
        with zellige.Block(ipu_id=0):
            x = self.table(words)
        for chip, layer in zip(self.chips, self.layers):
            with zellige.Block(ipu_id=chip):
                x = layer(x).tanh()
        return (x @ self.table.weight.t()).square().mean()


@pytest.mark.parametrize("plan", ["best", "poplibs"])
@pytest.mark.parametrize("chips", [(1, 1, 2, 0), (1, 2, 2, 3)])
def test_a_pipeline_holds_no_copy_of_a_tied_weight_or_its_gradient(chips, plan):
    module, words = Tied(chips), torch.randint(4000, (7, 2))
    outcomes = []
    for strategy in (zellige.PipelinedExecution(), zellige.ShardedExecution()):
        options = small().plan(plan).setExecutionStrategy(strategy)
        options.Training.gradientAccumulation(7)
        model = zellige.trainingModel(copy.deepcopy(module), options)
        model.check(words)
        outcomes.append(model.stats.peak_tile_bytes)
    table_bytes = module.table.weight.nbytes / 8
    assert outcomes[0] < outcomes[1] + table_bytes / 2


class Deep(nn.Module):
    def __init__(self, chips=1):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))
        if chips > 1:
            zellige.BeginBlock(self.layers[6], ipu_id=1)

    def forward(self, x):
        for layer in self.layers:
            x = nn.functional.gelu(layer(x)).softmax(1) + x.tanh()
        return x.square().mean()


@pytest.mark.parametrize(("plan", "chips"), [("best", 1), ("poplibs", 1), ("best", 2), ("poplibs", 2)])
def test_activations_in_streaming_memory_change_no_bit(plan, chips):
    module, x = Deep(chips), torch.randn(3 * 16, 32)
    outcomes = []
    for location in (zellige.TensorLocationSettings(), off_chip()):
        options = small().plan(plan).checked()
        options.Training.gradientAccumulation(3)
        options.TensorLocations.setActivationLocation(location)
        model = zellige.trainingModel(copy.deepcopy(module), options)
        model.check(x)
        outcomes.append((model.state_dict(), model.stats))
    (expected, plain), (state, stats) = outcomes
    close(state, expected, 0)
    assert stats.activity.streamed_bytes > 0 == plain.activity.streamed_bytes and stats.cycles > plain.cycles


def test_activations_in_streaming_memory_make_a_model_fit():
    def profile(location):
        options = zellige.Options().tiles(4).plan("poplibs")
        options.TensorLocations.setActivationLocation(location)
        return zellige.trainingModel(Deep(), options).inspect(torch.empty(1024, 32, device="meta"))

    assert profile(off_chip()).fits and not profile(zellige.TensorLocationSettings()).fits


@pytest.mark.parametrize("kind", [zellige.optim.AdamW, zellige.optim.LAMB])
def test_an_update_needs_no_second_copy_of_the_state(kind):
    layers = nn.Sequential(*(nn.Linear(128, 128, device="meta", dtype=torch.float16) for _ in range(16)))
    options = zellige.Options().tiles(4).plan("poplibs").replicationFactor(4)
    options.TensorLocations.setOptimizerLocation(sharded().useOnChipStorage(False))
    model = zellige.trainingModel(
        lambda x: layers(x).sum(), options, kind(layers.parameters(), accum_type=torch.float16)
    )
    peak = model.estimate(torch.empty(4, 128, device="meta", dtype=torch.float16)).peak_tile_bytes
    weights_and_sums = 2 * sum(weight.nbytes for weight in layers.parameters()) / 4
    assert weights_and_sums < peak < 1.5 * weights_and_sums


def test_the_default_plan_counts_what_each_stage_of_a_pipeline_keeps():
    def block():
        return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh())))

    layers = nn.Sequential(*(zellige.BeginBlock(block(), ipu_id=chip) for chip in range(4)))
    options = zellige.Options().tiles(4)
    options.Training.gradientAccumulation(8)
    model = zellige.trainingModel(lambda x: layers(x).sum(), options, torch.optim.SGD(layers.parameters(), 0.1))
    # One micro-batch's activations would fill a sixth of the chips, but the first stage has seven in flight.
    profile = model.inspect(torch.empty(8 * 512, 32, device="meta"))
    assert profile.fits and any(measure.startswith("Recomputed") for measure, _ in profile.fitting)
