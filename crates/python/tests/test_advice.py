"""Fitting and advice. Each remedy is applied by running its line."""

import copy
import re

import pytest
import torch
from torch.nn import functional as F

import node_classification
import zellige
from support import close


class Graph(torch.nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.embed = torch.nn.Linear(features, width)
        self.message = torch.nn.Linear(width, width)

    def forward(self, x, edges, y):
        hidden = self.embed(x)
        messages = self.message(hidden[edges[0]]).tanh()
        return F.cross_entropy(hidden.index_add(0, edges[1], messages), y)


class Stack(torch.nn.Module):
    def __init__(self, depth, width, pin=lambda x: x):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))
        self.pin = pin

    def forward(self, x):
        for layer in self.layers:
            x = self.pin(layer(x).tanh())
        return x.sin().mean()


def graph(nodes, edges, features):
    return torch.randn(nodes, features), torch.randint(nodes, (2, edges)), torch.randint(4, (nodes,))


def trained(module, options):
    return zellige.trainingModel(module, options, torch.optim.SGD(module.parameters(), lr=1))


def follow(module, options, batch):
    """The profile, once each of its remedies has been found to give what it promised."""
    before = copy.deepcopy(module.state_dict())
    model = trained(module, options)
    profile = model.profile(*batch)
    close(module.state_dict(), before, 0)
    assert model.compilations == profile.fits
    for remedy in profile.advice:
        names = {"model": copy.deepcopy(module), "options": options.clone(), "torch": torch, "zellige": zellige}
        exec(remedy.line, names)  # noqa: S102
        changed = trained(names["model"], names["options"])
        changed(*(x.half() if "half()" in remedy.line and x.is_floating_point() else x for x in batch))
        assert changed.stats.cycles == pytest.approx(remedy.after.cycles, rel=0.05), remedy
        assert remedy.line.splitlines()[0] in repr(profile)
    return profile


def test_a_run_time_graph_is_advised_to_be_a_constant():
    profile = follow(Graph(16, 16), zellige.Options().tiles(128), graph(2000, 8000, 16))
    assert profile.advice[0].line == 'options.constantInput("edges")'
    assert profile.advice[0].before.cycles == profile.cycles


def test_an_index_inside_a_graph_is_advised_to_be_a_constant():
    module = node_classification.Classifier(8)
    profile = trained(module, zellige.Options().tiles(64)).profile(node_classification.communities(600))
    assert profile.advice[0].line == 'options.constantInput("data.edge_index")'


def test_each_remedy_for_memory_fits_and_the_refusal_has_them():
    module, options, batch = Stack(2, 128), zellige.Options().tiles(4), [torch.randn(1280, 128)]
    profile = follow(module, options, batch)
    assert not profile.fits
    with pytest.raises(zellige.OutOfMemory, match=r"misses by \d+ bytes") as refusal:
        trained(module, options)(*batch)
    for words in ("options.tiles(", "gradientAccumulation(", "model.half()"):
        assert words in str(refusal.value) and any(words in remedy.line for remedy in profile.advice)


@pytest.mark.parametrize(
    ("make", "measure"),
    [
        (lambda: (Graph(8, 64), graph(100, 12_000, 8)), "slices"),
        (lambda: (Stack(24, 32), [torch.randn(1024, 32)]), "Recomputed"),
    ],
)
def test_a_measure_keeps_the_step(make, measure):
    module, batch = make()
    eager = copy.deepcopy(module)
    model = trained(module, zellige.Options().tiles(4))
    assert any(measure in name for name, _ in model.inspect(*batch).fitting)
    model(*batch)
    eager(*batch).backward()
    close(list(module.parameters()), [weight - weight.grad for weight in eager.parameters()])


def test_a_checkpoint_is_kept_and_passes_its_gradient():
    module, x = Stack(24, 32, zellige.recomputationCheckpoint), torch.randn(1024, 32)
    assert not trained(module, zellige.Options().tiles(4)).inspect(x).fits
    trained(module, zellige.Options().tiles(4)).check(x[:8])


def half_remedies(module, x):
    advice = trained(module, zellige.Options().tiles(4)).profile(x).advice
    return [remedy for remedy in advice if "half()" in remedy.line]


def test_f16_comes_with_the_difference_that_it_makes():
    module, x = Stack(2, 64), torch.randn(256, 64)
    (remedy,) = half_remedies(module, x)
    stated = float(re.search(r"In 3 steps on this batch, no result moved by more than ([\d.]+)%", remedy.caveat)[1])
    scaled = zellige.Options().tiles(4)
    scaled.Training.setAutomaticLossScaling(True)
    single, half = trained(copy.deepcopy(module), zellige.Options().tiles(4)), trained(module.half(), scaled)
    moved = max(abs(float(half(x.half())) / float(single(x)) - 1) for _ in range(3))
    assert 0 < 100 * moved <= stated < 100 * moved + 0.011


def test_f16_is_not_advised_where_it_overflows():
    assert not half_remedies(Stack(2, 64), 1e6 * torch.randn(256, 64))


def stats_under(plan, module, options, *batch):
    model = zellige.trainingModel(module, options.plan(plan), torch.optim.Adam(module.parameters()))
    return model.estimate(*batch)


@pytest.mark.parametrize("plan", ["best", "poplibs"])
def test_a_profile_gives_fit_and_time_under_both_plans(plan):
    module, x = Stack(2, 32), torch.randn(64, 32)
    model = zellige.trainingModel(module, zellige.Options().tiles(4).plan(plan), torch.optim.Adam(module.parameters()))
    model(x)
    assert model.recordings == 1
    profile = zellige.Profile(model.profile(x).json())
    assert not profile.poplibs_advice and profile.answers["best"].cycles < profile.answers["poplibs"].cycles
    for each in ("best", "poplibs"):
        stats, answer = stats_under(each, module, zellige.Options().tiles(4), x), profile.answers[each]
        assert answer.fits and (answer.cycles, answer.peak_tile_bytes) == (stats.cycles, stats.peak_tile_bytes)
        assert all(f"{stats.cycles:,} cycles" in text for text in (repr(profile)[:600], profile._repr_html_()))


def test_a_plan_that_refuses_the_model_has_no_answer():
    model = zellige.inferenceModel(lambda x: zellige.set_available_memory(x @ x, 0.1), zellige.Options().tiles(4))
    profile = model.profile(torch.randn(8, 8))
    assert list(profile.answers) == ["best"] and "refuses the model" in repr(profile)


@pytest.mark.parametrize(
    ("make", "rows", "words"),
    [
        (lambda: Stack(12, 64), 480, "recomputationCheckpoint"),
        (lambda: Stack(8, 144), 16, "setOptimizerLocation"),
    ],
)
def test_if_only_the_default_plan_fits_the_advice_makes_the_real_stack_fit(make, rows, words):
    module, options, x = make(), zellige.Options().tiles(4), torch.randn(rows, 1)
    x = x.repeat(1, module.layers[0].in_features)
    profile = zellige.trainingModel(module, options, torch.optim.Adam(module.parameters())).profile(x)
    assert profile.fits and not profile.answers["poplibs"].fits and "does not fit, by" in repr(profile)
    assert any(words in remedy.line for remedy in profile.poplibs_advice)
    assert all(words in text for text in (repr(profile), profile._repr_html_()))
    assert not any(layer._forward_hooks for layer in module.layers)
    for remedy in profile.poplibs_advice:
        names = {"model": copy.deepcopy(module), "options": options.clone(), "poptorch": zellige}
        exec(remedy.line, names)  # noqa: S102
        stats = stats_under("poplibs", names["model"], names["options"], x.half() if "half()" in remedy.line else x)
        assert (stats.cycles, stats.peak_tile_bytes) == (remedy.after.cycles, remedy.after.peak_tile_bytes), remedy
    with pytest.raises(zellige.OutOfMemory, match=words):
        stats_under("poplibs", module, options, x)
