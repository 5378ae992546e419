"""A graphed model inside a program that owns it, copies it, and changes it."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, nn, sp = OnFirstUse("torch"), OnFirstUse("torch.nn"), OnFirstUse("voxtool.torch")
helpers, pacing = OnFirstUse("tests.helpers.graphed"), OnFirstUse("voxtool.torch.graphing.pacing")
pytestmark = installed("torch")


def test_a_module_may_keep_its_own_graphed_methods(device):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = sp.SubMConv3d(4, 8, 3, bias=False), nn.BatchNorm1d(8)

        def backbone(self, x):
            return self.norm(self.conv(x).features)

        def forward(self, x):
            return getattr(self, "fast", self.backbone)(x).mean(1)

    model, x = Detector().to(device), helpers.frame(device, count=20)
    eager = deepcopy(model)
    model.other = sp.graphed(lambda x: model.backbone(x), x)
    model.fast = sp.graphed(model.backbone, x)
    assert model.train().to(device).state_dict().keys() == eager.state_dict().keys()
    del model.other
    copy = deepcopy(model)
    for _ in range(4):
        found = [(helpers.step(each, x), each.conv.weight.grad) for each in (model, copy, eager)]
        helpers.assert_near(found[:2], [found[2]] * 2, 1e-4)
    assert model.fast.ungraphed_calls == (4 if model.fast._variants.popitem()[1]._passes is None else 2)


def test_a_graphed_block_may_stand_in_a_sequence_and_in_a_graphed_model(device):
    model = sp.SparseSequential(sp.SubMConv3d(4, 8, 3), nn.Tanh()).to(device)
    eager, x = deepcopy(model), helpers.frame(device, count=20)
    model.add_module("0", sp.graphed(model[0], x))
    for each in (model, sp.graphed(model, x)):
        helpers.assert_near(each(x).features, eager(x).features, 1e-5)


def test_a_function_is_not_copied_without_its_modules():
    conv = sp.SubMConv3d(4, 8, 3)
    fast = sp.graphed(lambda x: conv(x).features, helpers.frame("cpu", count=20))
    with pytest.raises(voxtool.OptionError, match="would still use the original's modules"):
        deepcopy(fast)


@pytest.mark.gpu
def test_a_buffer_may_be_rewritten_but_not_changed_before_the_backward_pass(gpu):
    def work(model, x):
        first, shift = model(x), next(model.buffers())
        shift.copy_(shift.clone())
        helpers.loss_of([first, model(x)]).backward()

    model = helpers.Around(
        lambda self, x: (self.conv(x).features + self.shift).sin(), conv=sp.SubMConv3d(4, 8, 3)
    )
    model.register_buffer("shift", torch.tensor(0.5))
    twins = helpers.Twins(model, x := helpers.frame(gpu, count=20))
    twins.check(x, work=work)
    first = twins.fast(x)
    model.shift.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (first + twins.fast(x)).sum().backward()


CHANGES = {
    "a nested item": lambda m: m.settings.head["scales"].__setitem__(0, 3.0),
    "a field": lambda m: setattr(m.settings, "shift", 1.0),
    "an array in place": lambda m: m.sizes.fill(4),
    "a set": lambda m: m.skipped.add("tanh"),
    "an equal tensor": lambda m: setattr(m, "gain", m.gain.clone()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_deep_in_an_attribute_is_followed(gpu, name):
    def function(self, x):
        features = self.conv(x).features * self.settings.head["scales"][0] + self.settings.shift
        features = features * self.gain / float(self.sizes[1])
        return features if "tanh" in self.skipped else features.tanh()

    settings = SimpleNamespace(head={"scales": [2.0]}, shift=0.0)
    settings.head["all"] = settings
    parts = {"settings": settings, "sizes": np.ones(3), "skipped": set(), "gain": torch.ones(1, device=gpu)}
    model = helpers.Around(function, conv=sp.SubMConv3d(4, 8, 3), **parts)
    twins = helpers.Twins(model, x := helpers.frame(gpu, count=20))
    twins.check(x)
    for each in (twins.model, twins.eager):
        CHANGES[name](each)
    twins.check(x, ungraphed=1)


TEMPERATURE, TABLE = 2.0, {"gain": 1.5}


class Schedule:
    floor = 0.25

    def __init__(self):
        self.share, self.steps = 0.5, 0

    @property
    def weight(self):
        return self.floor + self.share


def cooled(features):
    return features / TEMPERATURE * TABLE["gain"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a global", "a global's item", "a field", "a class's field", "a closure"])
def test_a_value_that_the_code_names_is_followed_and_no_other(gpu, monkeypatch, name):
    def function(self, x):
        return cooled(self.conv(x).features) * schedule.weight + shift

    schedule, shift = Schedule(), 0.0
    twins = helpers.Twins(
        helpers.Around(function, conv=sp.SubMConv3d(4, 8, 3)), x := helpers.frame(gpu, count=20)
    )
    schedule.steps, schedule.share = 1, float("0.5")
    twins.check(x)
    match name:
        case "a global":
            monkeypatch.setitem(globals(), "TEMPERATURE", 3.0)
        case "a global's item":
            monkeypatch.setitem(TABLE, "gain", 3.0)
        case "a field":
            schedule.share = 3.0
        case "a class's field":
            monkeypatch.setattr(Schedule, "floor", 3.0)
        case _:
            shift = 3.0
    twins.check(x, ungraphed=1)


@pytest.mark.gpu
def test_the_modes_used_last_keep_their_graphs(gpu, monkeypatch):
    monkeypatch.setattr("voxtool.torch.graphing._MOST_VARIANTS", 2)
    fast = sp.graphed(sp.SubMConv3d(4, 8, 3).to(gpu), x := helpers.frame(gpu, count=20))
    (training,) = fast._variants.values()
    for is_training, has_gradients in ((False, False), (True, True), (False, True)):
        with torch.set_grad_enabled(has_gradients):
            fast.train(is_training)(x)
    assert training in fast._variants.values()
    assert len(fast._variants) == 2


@pytest.mark.parametrize(("period", "expected"), [(4, 5), (20, 7), (500, 19)])
def test_a_model_that_changes_every_few_calls_is_not_traced_without_end(period, expected):
    paced, traced_for, traces = pacing.Pacing(), 0, 0
    for call in range(10_000):
        state, earlier_calls = divmod(call, period)
        if state != traced_for and paced.gives_up(earlier_calls + 1, call):
            traced_for, traces = state, traces + 1
    assert traces == expected


def test_a_late_refusal_is_soon_tried_again():
    (paced := pacing.Pacing()).note_refusal(50_000)
    assert [paced.is_waiting(call) for call in (50_099, 50_100)] == [True, False]
    paced.note_refusal(50_100)
    assert [paced.is_waiting(call) for call in (50_299, 50_300)] == [True, False]
