"""Ordinary ways to write a model, which tracing must neither refuse nor get wrong."""

import copy
import warnings
from collections import deque

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed
from tests.torch.test_freezing import assert_same, check, frame

torch, sp, nn = OnFirstUse("torch"), OnFirstUse("voxtool.torch"), OnFirstUse("torch.nn")
pytestmark = installed("torch")


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(module)


WRAPPED = {
    "scripted": scripted,
    "compiled": lambda linear: torch.compile(linear, backend="eager"),
    "inference mode": lambda linear: torch.inference_mode()(linear.forward),
    "log sigmoid": lambda linear: nn.Sequential(linear, nn.LogSigmoid()),
    "power in place": lambda linear: lambda features: linear(features).pow_(2),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_head_between_layers(name, device):
    conv, head = sp.SubMConv3d(4, 4, 3).to(device), WRAPPED[name](nn.Linear(4, 4).to(device).eval())

    def model(x):
        return head(conv(x).features)

    check(copy.deepcopy(sp.freeze(model, frame(device))), model, frame(device, 1))


def test_a_constant_cached_in_the_shape_of_a_frame_is_no_memory(device):
    cache = {}

    def model(x):
        dense = x.dense()
        if not cache:
            cache.update(ramp=torch.ones_like(dense[0]).cumsum(1), ones=x.features.new_ones(1))
        return dense * cache["ramp"] + cache["ones"]

    frozen = sp.freeze(model, frame(device))
    assert not cache
    check(frozen, model, frame(device, 1))


@pytest.mark.parametrize("example", [1, 2])
@pytest.mark.parametrize("axes", [(), (0,)])
def test_squeeze_follows_the_batch_size(axes, example):
    def model(x):
        return x.dense().squeeze(*axes).flatten(1)

    frozen = sp.freeze(model, frame("cpu", batch=example))
    for batch in (1, 2, 3):
        check(frozen, model, frame("cpu", batch=batch))


def test_a_model_that_asks_for_the_batch_sizes_type_takes_only_the_examples():
    frozen = sp.freeze(lambda x: x.dense() * (1 if isinstance(x.batch_size, int) else 2), frame("cpu"))
    with pytest.raises(voxtool.DataError, match="was frozen for"):
        frozen(frame("cpu", batch=3))


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class CopiedAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items, doubled=items["dense"] * 2)


@pytest.mark.parametrize("kind", [OwnAttributes, CopiedAttributes])
def test_a_dicts_attributes_are_the_new_frames(kind):
    x = frame("cpu", 1)
    found = sp.freeze(lambda x: kind(dense=x.dense()), frame("cpu"))(x)
    assert (type(found), found.dense is found["dense"]) == (kind, True)
    assert_same(dict(vars(found)), dict(vars(kind(dense=x.dense().detach()))))


@pytest.mark.parametrize("memory", ["a queue that must fill", "key frames", "for an empty frame"])
def test_memory_that_the_second_call_does_not_use_is_refused(memory):
    seen, calls = deque(maxlen=8), []

    def model(x):
        if memory == "for an empty frame" and not len(x.features):
            return seen[-1] if seen else x.dense()
        seen.append(dense := x.dense())
        calls.append(None)
        if memory == "a queue that must fill" and len(seen) == seen.maxlen:
            return dense + seen[0]
        return dense * 0 if memory == "key frames" and len(calls) % 5 == 0 else dense

    with pytest.raises(voxtool.VoxtoolError, match=r"remembers an earlier frame|branches on a size"):
        sp.freeze(model, frame("cpu"))(frame("cpu", count=0))
    assert not seen


@pytest.mark.parametrize("kept", ["rows", "calls"])
def test_a_remembered_number_is_refused(kept):
    notes = {"rows": None, "calls": 0}

    def model(x):
        rows = x.features.shape[0]
        changed = notes["rows"] is not None and notes["rows"] != rows
        notes.update(rows=rows, calls=notes["calls"] + 1)
        return x.dense() * (2 if changed else 1) if kept == "rows" else notes["calls"]

    with pytest.raises(voxtool.OptionError, match="remembers an earlier frame"):
        sp.freeze(model, frame("cpu"))
    assert notes == {"rows": None, "calls": 0}


@pytest.mark.parametrize("read", [lambda x: int(x.features.shape[0]), lambda x: x.indices.numpy().max()])
def test_a_refusal_that_the_model_catches_still_counts(read):
    def model(x):
        try:
            return x.dense() * (1 + read(x) / 1e4)
        except Exception:
            return x.dense()

    with pytest.raises(voxtool.OptionError, match=r"plain number|outside torch"):
        sp.freeze(model, frame("cpu"))


NOTES = []


def test_no_symbol_stays_wherever_a_model_keeps_notes():
    sizes = []

    class Model(nn.Module):
        of_class = None

        def note(self, dense):
            NOTES.append(dense)
            Model.of_class = dense

        def forward(self, x):
            sizes.append(x.features.shape[0])
            self.note(dense := x.dense())
            return dense

    sp.freeze(Model().eval(), frame("cpu"))
    assert (sizes, NOTES, Model.of_class) == ([], [], None)
