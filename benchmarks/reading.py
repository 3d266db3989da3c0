"""`SlotDataset` and `hash_ids` beside plain Python that makes the same tensors."""

import gzip
import hashlib
import itertools
import random
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from timing import tabulate

import fleetps

BATCH_SIZE = 512
Slots = list[fleetps.DenseSlot | fleetps.SparseSlot]
Sample = dict[str, list[Any]]


def click_sample(draw: random.Random) -> Sample:
    """As PaddleRec's Criteo files: a label, 13 numbers, and 26 slots of one small id."""
    numbers = [round(draw.random(), draw.choice([1, 2, 3, 12])) for _ in range(13)]
    ids = {str(slot): [draw.randrange(10**6)] for slot in range(1, 27)}
    return {"click": [draw.randrange(2)], "dense_feature": numbers} | ids


def feed_sample(draw: random.Random) -> Sample:
    """A label, and 100 slots of up to 8 ids of 64 bits."""
    ids = {str(s): [draw.getrandbits(64) for _ in range(draw.randrange(9))] for s in range(100)}
    return {"click": [draw.randrange(2)]} | ids


def line_of(sample: Sample, format: str) -> str:
    if format == "multislot":
        return " ".join(str(x) for values in sample.values() for x in (len(values), *values))
    pair = "{0}:{1}" if format == "slot:value" else "{1}:{0}"
    return " ".join(pair.format(name, x) for name, values in sample.items() for x in values)


def plain_reader(path: Path, slots: Slots, format: str) -> Iterator[dict[str, Any]]:
    """Checks nothing, and appends straight to each batch's lists."""
    kinds = {slot.name: float if isinstance(slot, fleetps.DenseSlot) else int for slot in slots}
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        while lines := list(itertools.islice(file, BATCH_SIZE)):
            values: Sample = {name: [] for name in kinds}
            offsets: Sample = {name: [] for name, kind in kinds.items() if kind is int}
            for line in lines:
                for name, starts in offsets.items():
                    starts.append(len(values[name]))
                tokens, at = line.split(), 0
                if format == "multislot":
                    for name, kind in kinds.items():
                        end = at + 1 + int(tokens[at])
                        values[name].extend(map(kind, tokens[at + 1 : end]))
                        at = end
                elif format == "slot:value":
                    for token in tokens:
                        name, value = token.split(":")
                        values[name].append(kinds[name](value))
                else:
                    for token in tokens:
                        value, name = token.split(":")
                        values[name].append(kinds[name](value))
            yield {
                name: (as_ids(each), torch.tensor(offsets[name]))
                if name in offsets
                else torch.tensor(each).view(len(lines), -1)
                for name, each in values.items()
            }


def as_ids(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.uint64).view(torch.int64)


def compare(title: str, calls: dict[str, Callable[[], object]], items: int, rounds: int) -> None:
    """In CPU time, since no contender has a second thread or waits for the disk."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append((time.process_time() - start) / items * 1e6)
    tabulate(title, times, "µs each", "speed", lambda first, each: first / each)


def slots_of(sample: Sample) -> Slots:
    return [
        fleetps.SparseSlot(name) if name.isdigit() else fleetps.DenseSlot(name, len(values))
        for name, values in sample.items()
    ]


def compare_readers(path: Path, samples: list[Sample], format: str, rounds: int) -> None:
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(line_of(sample, format) + "\n" for sample in samples)
    slots = slots_of(samples[0])
    settings = {"format": format, "batch_size": BATCH_SIZE}
    ours = fleetps.SlotDataset(path, slots, **settings)
    shuffled = fleetps.SlotDataset(path, slots, shuffle_buffer=len(samples) // 4, **settings)
    torch.testing.assert_close(list(ours), list(plain_reader(path, slots, format)), rtol=0, atol=0)
    calls = {
        "plain Python": lambda: deque(plain_reader(path, slots, format), 0),
        "SlotDataset": lambda: deque(ours, 0),
        f"SlotDataset, shuffle_buffer={len(samples) // 4}": lambda: deque(shuffled, 0),
    }
    compare(f"lines of {path.name}, as {format}", calls, len(samples), rounds)


def compare_parquet(path: Path, samples: list[Sample], rounds: int) -> None:
    """Against pyarrow's decoding of the same file, which makes no tensors."""
    pq.write_table(pa.Table.from_pylist(samples), path)
    ours = fleetps.SlotDataset(path, slots_of(samples[0]), format="parquet", batch_size=BATCH_SIZE)
    calls = {
        "pyarrow alone": lambda: pq.ParquetFile(path).read(use_threads=False),
        "SlotDataset": lambda: deque(ours, 0),
    }
    compare(f"rows of {path.name}", calls, len(samples), rounds)


def compare_hashes(draw: random.Random, rounds: int) -> None:
    numbers = [draw.getrandbits(32) for _ in range(100_000)]
    words, tensor = [f"{number:08x}" for number in numbers], torch.tensor(numbers)

    def blake(word: str) -> int:
        return int.from_bytes(hashlib.blake2b(word.encode(), digest_size=8).digest(), "little")

    calls = {
        "a loop over hashlib.blake2b": lambda: as_ids([blake(word) for word in words]),
        "hash_ids, a list of strings": lambda: fleetps.hash_ids(words, "slot"),
        "hash_ids, a tensor of integers": lambda: fleetps.hash_ids(tensor, "slot"),
    }
    compare("hashed values", calls, len(words), rounds)


def run(rounds: int) -> None:
    draw = random.Random(0)
    clicks = [click_sample(draw) for _ in range(40 * BATCH_SIZE)]
    feeds = [feed_sample(draw) for _ in range(8 * BATCH_SIZE)]
    with tempfile.TemporaryDirectory() as folder:
        for name, samples, format in [
            ("clicks.txt", clicks, "slot:value"),
            ("clicks.txt", clicks, "multislot"),
            ("feeds.txt", feeds, "value:slot"),
            ("feeds.txt", feeds, "multislot"),
            ("clicks.gz", clicks, "slot:value"),
        ]:
            compare_readers(Path(folder, name), samples, format, rounds)
        compare_parquet(Path(folder, "clicks.parquet"), clicks, rounds)
    compare_hashes(draw, rounds)
