"""What a slot file's text becomes, and what is said when it is wrong."""

import bz2
import gzip
import io
import lzma
import random
import tarfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from slot_files import (
    FORMATS,
    SAMPLES,
    SLOTS,
    line_of,
    plain_sample,
    read,
    samples_in,
    text_of,
)

from fleetps import DenseSlot, FleetError, SlotDataset, SparseSlot, _native
from fleetps.data.slots import Collator, native_specs

BOM = b"\xef\xbb\xbf"
GOOD = "click:1 counters:1 counters:2"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "part-0"


@pytest.mark.parametrize("format", FORMATS)
def test_a_batch_has_matrices_and_bags_in_the_declared_order(path, format):
    path.write_bytes(text_of(SAMPLES, format))
    batch, short = SlotDataset(path, SLOTS, format=format, batch_size=2)
    expected = {
        "click": torch.tensor([[1.0], [0.0]]),
        "7": (torch.tensor([0, 2**63 - 1]), torch.tensor([0, 2])),
        "counters": torch.tensor([[0.5, -2], [0.25, 1e10]]),
        "tags": (
            torch.tensor([-(2**63), -1, 5, 12345678901234567890 - 2**64]),
            torch.tensor([0, 3]),
        ),
    }
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
    assert list(batch) == list(expected)
    assert samples_in([short]) == SAMPLES[2:]


SPELLINGS = {
    "bom": lambda text: BOM + text,
    "joined files with boms": lambda text: BOM + text.replace(b"\n", b"\n" + BOM),
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "tabs": lambda text: text.replace(b" ", b"\t"),
    "spaces": lambda text: b" " + text.replace(b" ", b"  \t ").replace(b"\n", b" \n\t"),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n \r\n"),
    "no final newline": lambda text: text[:-1],
    "gzip": gzip.compress,
    "gzip members": lambda text: b"".join(map(gzip.compress, [BOM + text[:9], b"", text[9:-1]])),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_way_that_a_file_was_saved_changes_nothing(path, format, spelling):
    assert read(path, SPELLINGS[spelling](text_of(SAMPLES, format)), format) == SAMPLES


@pytest.mark.parametrize("content", [b"", b"\n\r\n", BOM, gzip.compress(b"", mtime=0)])
def test_a_file_with_no_samples_gives_no_batch(path, content):
    assert read(path, content) == []


def test_pairs_come_in_any_order_and_undeclared_slots_are_skipped(path):
    line = b"tags:3 other:text counters:1 7:4 tags:2 click:0 77:9 counters:2 tags:3\nother:1 "
    assert read(path, line + GOOD.encode()) == [
        {"click": [0], "7": [4], "counters": [1, 2], "tags": [3, 2, 3]},
        {"click": [1], "7": [], "counters": [1, 2], "tags": []},
    ]


def test_names_that_differ_in_one_place_are_different_slots(path):
    names = ["x" * before + c + "x" * after for before in (0, 7, 8, 15) for after in (0, 1, 8, 20)
             for c in "ab城"]  # fmt: skip
    sample = {name: [index] for index, name in enumerate(names)}
    slots = [SparseSlot(name) for name in names if "b" not in name]
    found = read(path, text_of([sample], "slot:value"), slots=slots)
    assert found == [{slot.name: sample[slot.name] for slot in slots}]


def test_a_slot_that_never_appears_is_warned_of(path, caplog):
    read(path, text_of(SAMPLES, "slot:value"))
    assert caplog.text == ""
    read(path, text_of(SAMPLES, "slot:value"), slots=[*SLOTS, SparseSlot("tagz")])
    assert "['tagz'] had no id in the first reader's 3 samples" in caplog.text


def parse(text, format, slots=SLOTS):
    """The samples, or the number of the bad line."""
    batcher = _native.SlotBatcher(FORMATS.index(format), native_specs(slots), 1000, 0, 0)
    batcher.load(text)
    if fault := batcher.fill():
        return fault[4]
    return samples_in([Collator(slots).take(batcher)]) if batcher.drain() else []


@given(
    st.lists(st.integers(-(2**63), 2**64 - 1)),
    st.floats(-3.4e38, 3.4e38),
    st.sampled_from(["{!r}", "{:+.3f}", "{:.20E}", "{:.0f}."]),
)
def test_numbers_are_read_as_python_and_torch_read_them(ids, number, spelling):
    ids += [10**digits - less for digits in range(20) for less in (0, 1)]
    text = spelling.format(number)
    line = line_of({"x": [text, "1e-999"], "ids": ids}, "multislot").encode()
    assert parse(line, "multislot", [DenseSlot("x", 2), SparseSlot("ids")]) == [
        {"x": torch.tensor([float(text), 0]).tolist(), "ids": [x % 2**64 for x in ids]}
    ]


FUZZ_CASES = 4000
FRAGMENTS = [
    *(bytes([byte]) for byte in b'0123456789  ::\t\r\n-+.eE,"/\0\x1f\x7f\x80\xb0\xba\xff'),
    *b"nan inf 1e39 3.4028235e38 3.4028236e38 0x1 1_0 tags: :tags click 7: :7 00000000".split(),
    *(str(x).encode() for x in (2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**24)),
    BOM,
]


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_text_is_read_or_refused_as_the_plain_reader_does(path, format):
    draw, refused = random.Random(0), 0
    for case in range(FUZZ_CASES):
        text = bytearray(text_of(draw.choices(SAMPLES, k=2), format))
        for _ in range(draw.randint(1, 2)):
            at = draw.randrange(len(text) + 1)
            text[at : at + draw.choice([0, 0, 1, 1, 9])] = draw.choice([b"", *FRAGMENTS])
        text, expected = bytes(text), []
        for number, line in enumerate(text.split(b"\n"), 1):
            try:
                expected += filter(None, [plain_sample(line, format, SLOTS)])
            except ValueError:
                expected, refused = number, refused + 1
                break
        assert parse(text, format) == expected, text
        if isinstance(expected, int) and case % 20 == 0:
            with pytest.raises(FleetError, match=f"part-0, line {expected}[,:]"):
                read(path, text, format)
    assert 0.05 < refused / FUZZ_CASES < 0.95


@pytest.mark.parametrize(
    ("format", "line", "message"),
    [
        ("slot:value", f"{GOOD} tags:{2**64}", f", slot 'tags': '{2**64}' is not an id"),
        ("slot:value", f"{GOOD} tags:1.5", ", slot 'tags': '1.5' is not an id.*DenseSlot"),
        ("slot:value", f"{GOOD} 7:", ", slot '7': '' is not an id"),
        ("slot:value", f"{GOOD} 7:{'x' * 999}", r", slot '7': 'x{60}'\.\.\. is not an id"),
        ("slot:value", "click:nan", ", slot 'click': 'nan' is not a finite float32"),
        ("slot:value", "click:-inf", ", slot 'click': '-inf' is not a finite"),
        ("slot:value", "click:1e39", ", slot 'click': '1e39' is not a finite"),
        ("slot:value", "click:0,5", ", slot 'click': '0,5' is not a finite"),
        ("slot:value", "click:1", ", slot 'counters': it has 0 values, but its width is 2"),
        ("slot:value", f"{GOOD} click:0", ", slot 'click': it has 2 values, but its width is 1"),
        ("slot:value", f"{GOOD} tags", ": 'tags' is not one slot:value pair"),
        ("slot:value", f"{GOOD} x:1,tags:2", ": 'x:1,tags:2' is not one slot:value pair"),
        ("slot:value", f'"tags:2 {GOOD}', ": the name '\"tags' has a quote"),
        ("slot:value", f"{GOOD}\r{GOOD}", ", slot 'counters': .* carriage return"),
        ("slot:value", "\0\0\0", ": .* control characters"),
        ("slot:value", "# by day", ": .* a comment"),
        ("slot:value", "1 1 0 2 1 2 0", ": .* format='multislot'"),
        ("value:slot", "5:tags\u00a0", ": the name .* unseen space"),
        ("value:slot", "x:7", ", slot '7': 'x' is not an id"),
        ("multislot", "1 1 x", ", slot '7': 'x' is not a count"),
        ("multislot", f"1 1 {2**64 - 1} 5", ", slot '7': the line ends before this slot does"),
        ("multislot", "1 1 0 2 1 2", ", slot 'tags': the line ends before"),
        ("multislot", "1 1 0 0 0", ", slot 'counters': it has 0 values"),
        ("multislot", "1 1 0 2 1 2 0 1 9", ", slot 'tags': '1' follows this slot"),
        ("multislot", GOOD, ", slot 'click': .* format='slot:value' or 'value:slot'"),
    ],
)
def test_a_bad_line_is_named_with_its_slot_and_cause(path, format, line, message):
    with pytest.raises(FleetError, match=f"^{path}, line 5{message}"):
        read(path, text_of(SAMPLES, format) + b"\n" + line.encode(), format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_header_line_is_called_one(path, format):
    with pytest.raises(FleetError, match=r"line 1.*a header line"):
        read(path, BOM + b"click 7 counters tags\n" + text_of(SAMPLES, format), format)


@pytest.mark.parametrize(("written", "chosen"), [FORMATS[1:], FORMATS[:0:-1]])
def test_pairs_read_the_wrong_way_round_are_refused(path, written, chosen):
    samples = [{"1": [n % 2], "2": [100 + n], "3": [200 + n]} for n in range(5)]
    slots = [SparseSlot(name) for name in "123"]
    with pytest.raises(FleetError, match=f"Pass format='{written}'"):
        read(path, text_of(samples, written), chosen, slots)


def test_values_that_look_like_an_absent_slots_name_are_only_values(path):
    text = b"1:0 2:1 3:9 4:1\n" * 2000 + b"9:5\n"
    assert read(path, text, slots=[SparseSlot("9")]) == [{"9": []}] * 2000 + [{"9": [5]}]


def tarred(text):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        (member := tarfile.TarInfo("part-0")).size = len(text)
        tar.addfile(member, io.BytesIO(text))
    return archive.getvalue()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        *[
            (lambda text, encoding=encoding: text.decode().encode(encoding), "UTF-16 or UTF-32")
            for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")
        ],
        (lambda text: gzip.compress(text)[:-20], "cut short"),
        (lambda text: gzip.compress(text)[:-1], "cut short"),
        (lambda text: gzip.compress(text)[:-8] + bytes(8), r"damaged gzip file \(CRC"),
        (lambda text: gzip.compress(text)[:10] + b"\xff" * 9, "damaged gzip"),
        (lambda text: gzip.compress(gzip.compress(text)), "gzipped twice"),
        (bz2.compress, "bzip2"),
        (lzma.compress, "xz"),
        (tarred, "tar archive"),
    ],
)
def test_a_file_that_is_not_slot_text_is_told_apart(path, damage, cause):
    with pytest.raises(FleetError, match=f"^{path} is .*{cause}"):
        read(path, damage(text_of(SAMPLES * 200, "slot:value")))


def test_a_line_may_reach_the_limit_but_not_pass_it(path):
    longest, slots = b"a:1".ljust(_native.MAX_LINE_BYTES - 3) + b"a:2", [SparseSlot("a")]
    assert read(path, longest + b"\na:3", slots=slots) == [{"a": [1, 2]}, {"a": [3]}]
    with pytest.raises(FleetError, match="line 2: the line is over the limit of 16777216 bytes"):
        read(path, b"\n " + longest + b"\na:3", slots=slots)
