"""`HashTable` against a dict, and `RemoveDuplicate`."""

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp = OnFirstUse("torch"), OnFirstUse("voxtool.torch")
hashing, spatial = OnFirstUse("voxtool.torch.hash"), OnFirstUse("voxtool.torch.spatial")
pytestmark = installed("torch")


@pytest.mark.parametrize(("key_type", "scale"), [("int32", 1), ("int64", 2**40)])
def test_a_table_behaves_as_a_dict(device, key_type, scale):
    table, expected = hashing.HashTable(torch.device(device), getattr(torch, key_type), torch.int64, 8), {}
    generator = torch.Generator().manual_seed(0)
    for step, count in enumerate([5, 0, 9, 30, 30, 30, 0, 40, 40]):
        keys, values = (torch.randint(-40, 40, (2, count), generator=generator) * scale).to(device)
        keys, listed = keys.to(table.key_dtype), keys.tolist()
        found, missing = table.query(keys, torch.full_like(values, 77))
        assert found.tolist() == [expected.get(key, 77) for key in listed]
        assert missing.tolist() == [key not in expected for key in listed]
        given = dict(zip(listed, values.tolist(), strict=True))
        if step % 3 == 0:
            assert torch.equal(table.insert_exist_keys(keys, values), missing.to(torch.uint8))
            expected |= {key: value for key, value in given.items() if key in expected}
        elif step % 3 == 1:
            table.insert(keys)
            expected = dict.fromkeys(listed, 0) | expected
        else:
            table.insert(keys, values)
            expected |= given
        keys, values, size = (each.tolist() for each in table.items())
        assert (list(zip(keys, values, strict=True)), size) == (sorted(expected.items()), [len(expected)])
    assert table.assign_arange_().item() == len(expected)
    assert table.query(table.items()[0])[0].tolist() == list(range(len(expected)))


def test_a_table_refuses_other_types_and_lengths():
    table, keys = hashing.HashTable("cpu", torch.int32, torch.float32), torch.arange(3)
    with pytest.raises(voxtool.DataError, match=r"keys are torch\.int64"):
        table.insert(keys)
    with pytest.raises(voxtool.DataError, match="one value for each key"):
        table.insert(keys.int(), torch.ones(2))
    with pytest.raises(voxtool.OptionError, match="table of integers"):
        table.assign_arange_()


def test_removing_duplicates_keeps_each_cells_first_row(device):
    rows = [[1, 0, 2], [0, 3, 1], [1, 0, 2], [0, 0, 0], [0, 3, 1]]
    features = torch.arange(5.0, device=device)[:, None].requires_grad_()
    x = sp.SparseConvTensor(features, torch.tensor(rows, dtype=torch.int32, device=device), [4, 4], 2)
    y = spatial.RemoveDuplicate()(x)
    y.features.sum().backward()
    assert (y.indices.tolist(), y.features.tolist()) == ([rows[3], rows[1], rows[0]], [[3], [1], [0]])
    assert (x.indices.tolist(), features.grad[:, 0].tolist()) == (rows, [1, 1, 0, 1, 0])
    assert spatial.RemoveDuplicate()(x.select_by_index(features[:, 0] < 0)).indices.shape == (0, 3)
