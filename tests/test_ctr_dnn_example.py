import gzip
import importlib
import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT

import fleetps

EXAMPLE = ROOT / "examples" / "ctr_dnn"
NAMES = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
ROWS = [
    ["1", "-2", "", *"34567890123", "00123456", "", *["68fd1e64"] * 24],
    ["0", "", "1382", *"00000000000", "12e45678", "00000007", *["7b4723c4"] * 23, ""],
    ["0", "7", "0", *"11111111111", "00123456", "0000000a", *["68fd1e64"] * 24],
]


def text_of(rows, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


TEXT = text_of(ROWS)


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


@pytest.fixture
def run(example, monkeypatch, capsys):
    def main(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        example(script).main()
        return capsys.readouterr().out

    return main


@pytest.fixture
def read(example, tmp_path):
    def only_batch(content, name="log.tsv", format="criteo", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (batch,) = example("clicks").read([tmp_path / name], format, **options)
        return batch

    return only_batch


def figure(pattern, output):
    return float(re.search(pattern, output)[1])


def test_two_workers_export_what_predicts_the_same_with_no_server(
    example, run, processes, tmp_path
):
    generate = example("clicks").generate
    train = generate(12_000, seed=3)
    train.to_csv("train.tsv.gz", sep="\t", header=False, index=False)
    generate(2000, seed=4).to_csv("test.tsv", sep="\t", header=False, index=False)
    arguments = ["--train", "train.tsv.gz", "--test", "test.tsv", "--scores", "live.txt"]
    job = processes.torchrun(2, EXAMPLE / "train.py", *arguments, "--count-filter", 2)
    output = job.finish()
    processes.close()

    assert "samples 12000" in output
    # After so few async steps the AUC is 0.70, give or take 0.03 with the order of the pushes.
    assert figure(r"test auc (\S+)", output) > 0.6
    repeated = sum((train[name].value_counts() > 1).sum() for name in NAMES[14:])
    # An id whose only repeats fall into one batch gets no row.
    assert 0.95 * repeated < figure(r"exported (\d+) rows", output) <= repeated
    assert f"test {run('predict', 'test.tsv', '--scores', 'served.txt')}" in output
    assert np.array_equal(np.loadtxt("served.txt"), np.loadtxt("live.txt"))


def test_with_no_data_it_learns_a_generated_log(run):
    trained, served = run("train"), run("predict")
    assert "generated" in trained and "generated" in served
    assert figure(r"test auc (\S+)", trained) == figure(r"auc (\S+)", served) > 0.7


def test_it_learns_from_slot_files_and_predicts_with_no_label(run, tmp_path):
    features = [f"{'dense_feature:0 ' * 13}3:{n % 2} 3:9 26:{2**64 - 1}\n" for n in range(400)]
    (tmp_path / "log").write_text("".join(f"click:{n % 2} {f}" for n, f in enumerate(features)))
    (tmp_path / "new").write_text("".join(features))
    options = ["--format", "slot:value", "--scores"]
    output = run("train", "--train", "log", "--test", "log", "--epochs", 3, *options, "live.txt")
    assert "exported 4 rows" in output and "test auc 1.0000 samples 400" in output
    assert run("predict", "new", "--no-label", *options, "served.txt") == "samples 400\n"
    assert np.array_equal(np.loadtxt("served.txt"), np.loadtxt("live.txt"))


def test_criteos_fields_become_numbers_and_hashed_ids(read):
    batch = read(TEXT)
    assert batch.label.tolist() == [1, 0, 0]
    expected = torch.tensor([[1 / 3, 1], [1, 1383], [8, 1]]).log()
    torch.testing.assert_close(batch.dense[:, :2], expected)
    ids = [fleetps.hash_ids(row[n], NAMES[n]) for n in range(14, 40) for row in ROWS]
    assert batch.ids.tolist() == ids
    assert batch.offsets.tolist() == list(range(78))
    unlabelled = read(text_of(row[1:] for row in ROWS), has_label=False)
    torch.testing.assert_close(unlabelled, batch._replace(label=None))


def test_each_slot_of_each_sample_is_one_bag(read):
    dense = "13" + " 0.5" * 13
    lines = f"1 1 {dense} 2 7 8{' 0' * 24} 1 9\n1 0 {dense} 0 1 5{' 0' * 24}\n"
    batch = read(lines, format="multislot")
    bags = [bag.tolist() for bag in batch.ids.tensor_split(batch.offsets[1:])]
    assert bags == [[7, 8], [], [], [5], *[[]] * 46, [9], []]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.tsv", "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("log.tsv", "\n" + TEXT.upper().replace("\n", "\n\n" + "\t" * 39 + "\n")),
        ("log.tsv", TEXT.replace("1382", "1.382E+03").replace("-2", "-2.0")),
        ("log.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("log.csv", text_of([NAMES, *ROWS], ", ").rstrip("\n")),
        ("log.csv", text_of([[f'"{field}"' for field in row] for row in ROWS], ";")),
        ("log.csv", text_of([["Id", *NAMES[::-1]], *(["5", *row[::-1]] for row in ROWS)], ",")),
    ],
    ids=["bom and crlf", "empty rows", "floats", "gzip", "header", "quotes", "other columns"],
)
def test_files_as_users_save_them_read_the_same(read, name, content):
    torch.testing.assert_close(read(content, name), read(TEXT))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n" + TEXT.replace("12e45678", "1.2E+45679"), r"line 3: C1 is '1.2e\+45679'"),
        (TEXT.replace("0000000a", "a"), "line 3: C2 is 'a'"),
        (TEXT.replace("1382", "1.382"), "line 2: I2 is '1.382'"),
        ("2" + TEXT[1:], "line 1: label is '2'"),
        (TEXT.replace("\t\n", "\n"), "line 2 has 39 fields, not 40"),
        ("My export\n" + TEXT, "line 1 is neither a header nor 40 fields"),
        (text_of([["click", *NAMES[1:]], *ROWS]), "line 1: the header has 0 columns named label"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        ("\n", "is empty"),
    ],
    ids=lambda value: value if len(value) < 50 else "file",
)
def test_a_bad_file_is_named_with_its_line(example, read, content, cause):
    with pytest.raises(example("criteo").DataError, match=f"log.tsv.*{cause}"):
        read(content)


def test_workers_read_each_line_once_across_blocks(example, tmp_path, monkeypatch):
    criteo, path = example("criteo"), tmp_path / "log.tsv"
    monkeypatch.setattr(criteo, "BLOCK_LINES", 2)
    path.write_text(text_of([NAMES, *(["0", str(line), *ROWS[0][2:]] for line in range(2, 9))]))
    frame = pd.concat(block for part in range(3) for block in criteo.read(path, NAMES, part, 3))
    assert sorted(frame.I1.items()) == [(line, line) for line in range(2, 9)]


def test_the_auc_counts_ordered_pairs_and_half_of_the_ties(example):
    scores, clicked = torch.randint(20, (300,)).numpy(), (torch.rand(300) < 0.3).numpy()
    ordered = (np.sign(scores[clicked, None] - scores[~clicked]).mean() + 1) / 2
    assert example("dnn").auc(scores, clicked) == pytest.approx(ordered)
