"""Parquet files, against the Python values that they were written from."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from slot_files import samples_in

from fleetps import ConfigurationError, DenseSlot, FleetError, SlotDataset, SparseSlot, hash_ids

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("parquet") / "train.parquet"


def dataset(path, columns, slots, group=3, **options):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return SlotDataset(path, slots, format="parquet", batch_size=4, **options)


def listed(value):
    return [x for x in (value if isinstance(value, list) else [value]) if x is not None]


def hashed(value, slot):
    return [x % 2**64 for x in hash_ids(listed(value), slot).tolist()] if listed(value) else []


def maybe(strategy):
    return st.none() | strategy


ROW = st.fixed_dictionaries({
    "user": maybe(st.integers(-(2**31), 2**31 - 1)),
    "items": maybe(st.lists(maybe(st.integers(0, 2**64 - 1)), max_size=3)),
    "city": maybe(st.text(max_size=3)),
    "tags": maybe(st.lists(maybe(st.text(max_size=2)), max_size=3)),
    "click": st.booleans(),
    "pair": maybe(st.lists(maybe(st.floats(-9, 9, width=32)), min_size=2, max_size=2)),
})  # fmt: skip
SCHEMA = pa.schema({
    "user": pa.int32(), "items": pa.list_(pa.uint64()), "city": pa.dictionary("int32", "string"),
    "tags": pa.large_list(pa.string()), "click": pa.bool_(), "pair": pa.list_(pa.float64()),
})  # fmt: skip
SLOTS = [
    SparseSlot("user"), DenseSlot("pair", 2, default=7), SparseSlot("items"), SparseSlot("city"),
    SparseSlot("tags"), DenseSlot("click"),
]  # fmt: skip


@given(st.lists(ROW, min_size=1, max_size=12), st.integers(1, 5))
@pytest.mark.filterwarnings("ignore:.*no id")
def test_integers_strings_lists_and_nulls(path, rows, group):
    expected = [
        {name: [x % 2**64 for x in listed(row[name])] for name in ("user", "items")}
        | {name: hashed(row[name], name) for name in ("city", "tags")}
        | {"click": [row["click"]], "pair": [7 if x is None else x for x in row["pair"] or [7, 7]]}
        for row in rows
    ]
    assert samples_in(dataset(path, pa.Table.from_pylist(rows, SCHEMA), SLOTS, group)) == expected


@pytest.mark.parametrize("group", [7, 1000])
@pytest.mark.parametrize("loaders", [0, 2])
def test_workers_share_the_rows_evenly_and_read_each_once(path, monkeypatch, group, loaders):
    shares = []
    for rank in range(3):
        monkeypatch.setenv("WORLD_SIZE", "3")
        monkeypatch.setenv("RANK", str(rank))
        data = dataset(path, {"n": range(300)}, [SparseSlot("n")], group)
        loader = torch.utils.data.DataLoader(data, None, num_workers=loaders)
        shares.append([sample["n"][0] for sample in samples_in(loader)])
    assert sorted(n for share in shares for n in share) == list(range(300))
    assert all(abs(len(share) - 100) <= 1 for share in shares)


@pytest.mark.parametrize(
    ("column", "slot", "cause"),
    [
        ([1.0, None], SparseSlot("a"), "holds double.*Int64"),
        (["x"], DenseSlot("a"), "holds string"),
        ([[[1]]], SparseSlot("a"), "holds list"),
        ([1, 2, 3, 4, None], DenseSlot("a"), "row 4, slot 'a': it is null.*default="),
        ([1, float("nan")], DenseSlot("a", default=0), "row 1, slot 'a': nan is not a finite"),
        ([1e39], DenseSlot("a"), "row 0.*not a finite float32"),
        ([[1, 2], [1]], DenseSlot("a", 2, default=0), "row 1.*1 values, but its width is 2"),
        ([1], SparseSlot("A"), r"no column 'A', but has \['a'\]"),
    ],
)
def test_a_bad_column_is_named(path, column, slot, cause):
    with pytest.raises(FleetError, match=rf"train\.parquet.*{cause}"):
        list(dataset(path, {"a": column}, [slot]))


def test_a_cut_file_and_a_wrong_format_are_named(path):
    dataset(path, {"a": [1]}, slots := [SparseSlot("a")])
    with pytest.raises(FleetError, match="Pass format='parquet'"):
        list(SlotDataset(path, slots, format="slot:value", batch_size=1))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FleetError, match=r"train\.parquet is not a whole Parquet file"):
        list(SlotDataset(path, slots, format="parquet", batch_size=1))


def test_the_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "fleetps.data.parquet", raising=False)
    with pytest.raises(ConfigurationError, match=r"needs pyarrow.*\[parquet\]"):
        SlotDataset(path, [SparseSlot("a")], format="parquet", batch_size=1)


@pytest.mark.parametrize("kind", ["string", "large_string", "string_view", "binary"])
def test_every_kind_of_text_gives_the_same_ids(path, kind):
    found = samples_in(dataset(path, {"a": pa.array(["x", None], kind)}, [SparseSlot("a")]))
    assert found == [{"a": hashed("x", "a")}, {"a": []}]
