"""Padded networks against ordinary ones."""

from dataclasses import fields

import numpy as np

ZERO_PADDED = ("features", "labels", "mask", "counter", "offsets", "pair_num")


def arrays_of(result):
    values = {item.name: getattr(result, item.name) for item in fields(result)}
    return {name: value for name, value in values.items() if hasattr(value, "dtype")}


def assert_padded(found, expected, name):
    room = [(0, more) for more in np.subtract(found.shape, expected.shape)]
    padding = 0 if name.rpartition(" ")[2] in ZERO_PADDED else -1
    np.testing.assert_array_equal(found, np.pad(expected, room, constant_values=padding), name, strict=True)


def mask_order(mask):
    numbers = [int.from_bytes(words.astype("<u4").tobytes(), "little") for words in mask]
    return np.array(sorted(range(len(mask)), key=numbers.__getitem__), np.int32)


def assert_layer(found, expected, name):
    for field, array in arrays_of(expected).items():
        assert_padded(getattr(found, field), array, f"{name} {field}")
    if expected.layout == "table":
        assert_padded(found.mask_argsort, mask_order(expected.mask), f"{name} mask_argsort")
    assert (found.input_count, found.output_count) == (expected.num_inputs, expected.num_outputs)
    for field in ("mode", "kernel", "stride", "padding", "spatial_shape", "out_shape", "batch_size"):
        assert getattr(found, field) == getattr(expected, field)


def assert_network(found, expected):
    """Both are in host memory."""
    assert list(found.layers) == list(expected.layers)
    for field, array in arrays_of(expected).items():
        if field != "point_batch":
            assert_padded(getattr(found, field), array, field)
    for name, book in expected.layers.items():
        assert_layer(found.layers[name], book, name)
    assert found.counts == counts_of(expected)


def counts_of(network):
    return {"input": len(network.coords)} | {name: book.num_outputs for name, book in network.layers.items()}


def assert_same(found, expected):
    """Two networks of one type, in host memory."""
    assert type(found) is type(expected)
    for ours, theirs in zip(
        [found, *found.layers.values()], [expected, *expected.layers.values()], strict=True
    ):
        assert arrays_of(ours).keys() == arrays_of(theirs).keys()
        assert getattr(ours, "num_pairs", None) == getattr(theirs, "num_pairs", None)
        for name, array in arrays_of(theirs).items():
            if not name.startswith("_"):
                np.testing.assert_array_equal(getattr(ours, name), array, name, strict=True)
