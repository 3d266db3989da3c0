"""Lines that begin with a bare label, and dense slots with a default."""

import pytest
import torch
from slot_files import read

from fleetps import ConfigurationError, DenseSlot, FleetError, SlotDataset, SparseSlot

LABEL = DenseSlot("label")
ALL = [LABEL, SparseSlot("*")]
BINARY = b"+1 3:1 11:1\n-1 qid:4 7:1 9:0 # a remark\n# another\n0\n"
BINARY_SAMPLES = [
    {"label": [1], "*": [3, 11]}, {"label": [-1], "*": [7]}, {"label": [0], "*": []},
]  # fmt: skip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.txt"


@pytest.mark.parametrize(
    "content",
    [
        BINARY,
        b"\xef\xbb\xbf" + BINARY.replace(b"\n", b"\r\n\r\n"),
        BINARY.replace(b" ", b"\t").rstrip(),
    ],
)
def test_the_indexes_of_binary_features_are_the_ids(path, content):
    assert read(path, content, "libsvm", ALL) == BINARY_SAMPLES


def test_weighted_features_give_the_product_with_the_dense_matrix(path):
    matrix = torch.randn(50, 20) * (torch.rand(50, 20) < 0.3)
    lines = (
        "1 " + " ".join(f"{index}:{value!r}" for index, value in enumerate(row) if value) + "\n"
        for row in matrix.tolist()
    )
    path.write_text("".join(lines))
    slots, bag = [LABEL, SparseSlot("*", weighted=True)], torch.nn.EmbeddingBag(20, 4, mode="sum")
    dataset = SlotDataset(path, slots, format="libsvm", batch_size=16)
    found = torch.cat([bag(*batch["*"]) for batch in dataset])
    torch.testing.assert_close(found, matrix @ bag.weight)


def test_libffm_fields_are_slots(path):
    slots = [LABEL, SparseSlot("0"), DenseSlot("2", default=-1), SparseSlot("*")]
    assert read(path, b"1 0:5:1 0:6:1 1:70:1 2:9:0.5\n0 3:8:1\n", "libsvm", slots) == [
        {"label": [1], "0": [5, 6], "2": [0.5], "*": [70]},
        {"label": [0], "0": [], "2": [-1], "*": [8]},
    ]


def test_several_labels_go_to_a_sparse_slot(path):
    slots = [SparseSlot("labels"), SparseSlot("*")]
    assert read(path, b"4,2 1:1\n", "libsvm", slots) == [{"labels": [4, 2], "*": [1]}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1 3:0.5", "would drop.*weighted=True"),
        (b"3:1 4:1", "is not a label"),
        (b"1 3", "index:value or field:index:value"),
        (b"1 1:2:3:4", "index:value or field:index:value"),
        (b"1 3:nan", "nan"),
        (b"label 3:1", "label"),
        (b"1,0 3:1", "2 values"),
    ],
)
def test_a_bad_line_is_named(path, line, cause):
    with pytest.raises(FleetError, match=rf"train\.txt.*2.*{cause}"):
        read(path, b"1 1:1\n" + line + b"\n", "libsvm", ALL)


@pytest.mark.parametrize("format", ["multislot", "slot:value", "value:slot"])
def test_another_format_points_to_libsvm(path, format):
    with pytest.raises(FleetError, match="format='libsvm'"):
        read(path, BINARY, format, [LABEL, SparseSlot("3")])


@pytest.mark.parametrize(
    ("format", "content"),
    [("slot:value", b"a:1 b:2 b:3\na:4\n"), ("multislot", b"1 1 2 2 3\n1 4 0")],
)
def test_a_missing_dense_slot_takes_its_default_or_is_refused(path, format, content):
    found = read(path, content, format, [SparseSlot("a"), DenseSlot("b", 2, default=0.5)])
    assert [sample["b"] for sample in found] == [[2, 3], [0.5, 0.5]]
    with pytest.raises(FleetError, match="0 values, but its width is 2"):
        read(path, content, format, [SparseSlot("a"), DenseSlot("b", 2)])


@pytest.mark.parametrize("default", [float("nan"), 1e39, "0", [0]])
def test_a_default_is_one_finite_number(default):
    with pytest.raises(ConfigurationError, match="default of slot 'b'"):
        DenseSlot("b", default=default)


def test_only_libsvm_has_weights(path):
    with pytest.raises(ConfigurationError, match="only libsvm has weights"):
        read(path, b"a:1\n", "slot:value", [SparseSlot("a", weighted=True)])


def test_a_field_of_several_numbers_is_refused_since_its_order_is_open(path):
    with pytest.raises(ConfigurationError, match=r"any order.*weighted=True"):
        read(path, b"1 0:1:0.5 0:0:0.25\n", "libsvm", [LABEL, DenseSlot("0", 2)])


def test_a_misspelt_dense_slot_with_a_default_is_warned_of(path, caplog):
    slots = [DenseSlot("clik", default=0), DenseSlot("age", default=0)]
    read(path, b"click:1\nclick:0\nclick:1 age:3\n", "slot:value", slots)
    assert "The slots ['clik'] had no id" in caplog.text
