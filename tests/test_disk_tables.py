"""Native tables with rows on disk, against tables that are all in RAM."""

import contextlib
import os
import resource
import tempfile

import numpy as np
import pytest

from fleetps import _native
from fleetps._native import Rule, Settings, SparseTable, TieredTable
from fleetps.storage.memory import StorageError

ADD, ADAM = Settings(Rule.add), Settings(Rule.adam, lr=0.1, beta1=0.9, beta2=0.99, eps=1e-8)
EVERY_KERNEL = _native.settings_of_every_kernel()
BOUNDS = [{}, {"max_rows": 2500}, {"pushes": 2}, {"probability": 0.6, "max_rows": 1500}]
ROW_DTYPES = "float32", "bfloat16", "float16"
KIB, MIB, NO_LIMIT = 1 << 10, 1 << 20, 2**62
ONE_THREAD = _native.Threads(1)


@pytest.fixture
def disk(tmp_path):
    """Makes a tier. Its `file` is the spill file."""
    with tempfile.TemporaryFile(dir=tmp_path, buffering=0) as file:

        def make(limit, max_bytes=1 << 30, **options):
            budget = _native.Budget()
            budget.limit = limit
            return _native.DiskTier(budget, file.fileno(), "the-file", max_bytes, **options)

        make.file = file
        yield make


def look_up(tables, ids):
    """As a pull does, which brings the rows into RAM."""
    counts, joined = [len(ids)] * len(tables), np.tile(ids, len(tables))
    how = 0, False, lambda n: np.empty(n, np.float32), ONE_THREAD
    return tables[0].read_each(tables, counts, joined, *how)


def fill(table, ids, settings=ADD, at_once=2000):
    for piece in np.array_split(ids, -(-len(ids) // at_once)):
        values = np.repeat(piece.astype(np.float32), table.dim)
        assert table.push(settings, piece, values) == (None, 0)


def by_id(ids, *arrays):
    order = ids.argsort()
    return [array[order].tobytes() for array in (ids, *arrays)]


def joined(pieces):
    return by_id(*map(np.concatenate, zip(*pieces, strict=True)))


def contents(table):
    waiting = joined(map(table.dump_waiting, range(_native.TABLE_PARTS))) if table.waiting else []
    return by_id(*table.dump(0, table.end)), waiting, len(table), table.step, table.evicted


class Twins:
    """Makes random calls on tables in RAM and on their twins, which must answer alike."""

    def __init__(self, seed, tier):
        self.rng = rng = np.random.default_rng(seed)
        self.settings, dim = EVERY_KERNEL[seed % len(EVERY_KERNEL)], int(rng.choice([7, 16, 24]))
        options = [
            {"scale": 0.5, "seed": n, "row_dtype": ROW_DTYPES[(seed + n) % 3], **rng.choice(BOUNDS)}
            for n in range(2)
        ]
        self.plain = [SparseTable(dim, **each) for each in options]
        self.tiered = [TieredTable(tier, dim, **each) for each in options]
        for table in self.plain + self.tiered:
            table.keeps_journal = True
        self.dim, self.snapshots = dim, {}

    def ids(self, most=600):
        ranks = (6000 ** self.rng.random(self.rng.integers(most))).astype(np.int64)
        return np.unique(np.concatenate([ranks, self.rng.integers(6000, size=most // 3)])) << 37

    def floats(self, rows):
        return self.rng.standard_normal((rows, self.dim), np.float32)

    def both(self, call):
        n = self.rng.integers(2)
        np.testing.assert_equal(call(self.tiered[n]), call(self.plain[n]))

    def push(self, settings=None):
        ids, ahead = self.ids(), self.ids()
        counts, values = [len(ids)] * 2, self.floats(2 * len(ids))
        TieredTable.read_ahead(self.tiered, [len(ahead)] * 2, np.tile(ahead, 2))
        how = counts, np.tile(ids, 2), settings or self.settings, values, ONE_THREAD
        assert TieredTable.push_each(self.tiered, *how) == SparseTable.push_each(self.plain, *how)
        if self.rng.random() < 0.7:
            assert look_up(self.tiered, ahead).tobytes() == look_up(self.plain, ahead).tobytes()

    def read(self):
        ids, column = self.ids(), int(self.rng.integers(4))
        self.both(lambda table: table.read(ids, column, False))
        self.both(lambda table: table.read_records(ids))

    def write(self):
        ids, column = self.ids(), int(self.rng.integers(2))
        values = self.floats(len(ids))
        self.both(lambda table: table.write(ids, column, values))

    def erase(self):
        ids = self.ids(100)
        self.both(lambda table: table.erase(ids))

    def shrink(self):
        rule = self.rng.choice([25, NO_LIMIT]), self.rng.choice([0, 2, 18])
        parts = self.rng.integers(_native.TABLE_PARTS, size=12)
        self.both(lambda table: [table.shrink(part, *rule) for part in parts])

    def scan_for_a_delta(self):
        steps, size = self.rng.choice([1, 3, 20]), self.rng.choice([97, 5000])

        def scan(table):
            starts = range(0, table.end + 1, size)
            return np.sort(np.concatenate([table.scan(at, at + size, steps) for at in starts]))

        self.both(scan)

    def copy_records(self):
        """Gives some ids the records of others, as a move does with a table that is far ahead."""
        n, ids = self.rng.integers(2), self.ids(200)
        records = self.plain[n].read_records(self.rng.permutation(ids))
        assert self.tiered[n].write_records(ids, *records) == 0
        assert self.plain[n].write_records(ids, *records) == 0

    def reset_state(self):
        if not self.snapshots:
            self.both(lambda table: table.reset_state())

    def save_a_piece(self):
        """A snapshot goes on over many calls, and must give the table as it was at the first."""
        n = self.rng.integers(2)
        twins = self.plain[n], self.tiered[n]
        if n not in self.snapshots:
            self.snapshots[n] = contents(twins[0])[:2], [[], []], [[], []]
            for table in twins:
                table.begin_snapshot()
            return
        wanted, rows, waiting = self.snapshots[n]
        for table, its_rows, its_waiting in zip(twins, rows, waiting, strict=True):
            its_rows.append(table.take_rows(1200))
            parts = range(len(its_waiting), min(len(its_waiting) + 128, _native.TABLE_PARTS))
            its_waiting += map(table.take_waiting, parts)
        if len(rows[0]) > 1 and len(rows[0][-1][0]) < 1200:
            for table, its_rows, its_waiting in zip(twins, rows, waiting, strict=True):
                assert (joined(its_rows), joined(its_waiting) if wanted[1] else []) == wanted
                table.end_snapshot()
            del self.snapshots[n]

    def compare_journals(self):
        for plain, tiered in zip(self.plain, self.tiered, strict=True):
            wanted, found = (list(map(np.sort, t.take_journal())) for t in (plain, tiered))
            np.testing.assert_equal(found, wanted)
            assert len(plain) == len(tiered)


@pytest.mark.parametrize("seed", range(len(EVERY_KERNEL) + 4))
def test_a_table_with_a_tiny_cache_equals_one_in_ram_bit_for_bit(disk, seed):
    limit = 576 * KIB
    tier = disk(limit, tries_direct=seed % 8 < 2, tries_aio=seed % 8 == 0)
    twins = Twins(seed, tier)
    for _ in range(15):  # So the rows are on disk before their rule makes them wider.
        twins.push(ADD)
    calls = {
        twins.push: 12, twins.read: 2, twins.write: 2, twins.erase: 1, twins.shrink: 1,
        twins.scan_for_a_delta: 2, twins.copy_records: 1, twins.reset_state: 0.3,
        twins.save_a_piece: 5,
    }  # fmt: skip
    weights = np.array(list(calls.values()))
    for call in twins.rng.choice(list(calls), 130, p=weights / weights.sum()):
        call()
        twins.compare_journals()
        assert tier.ram_bytes <= limit + 16 * KIB  # A snapshot reads through a block of its own.
    assert list(map(contents, twins.tiered)) == list(map(contents, twins.plain))
    assert tier.misses > 400, "the rows were not on disk"


def test_a_load_into_a_tiny_cache_keeps_the_rows_that_one_into_ram_keeps(disk):
    saved = SparseTable(8, pushes=2)
    for step in range(40):
        fill(saved, np.arange(500 * step, 500 * step + 900), ADAM)
    tables = SparseTable(8, max_rows=9000), TieredTable(disk(512 * KIB), 8, max_rows=9000)
    for table in tables:
        table.step = saved.step
        for first in np.random.default_rng(0).permutation(range(0, saved.end, 1000)):
            assert table.load(*saved.dump(first, first + 1000), 0, 1) == 0
        table.trim()
    assert contents(tables[0]) == contents(tables[1])
    assert len(tables[1]) == 9000 and tables[1].disk_rows > 5000


@pytest.mark.parametrize("begins_in_ram", [False, True])
def test_a_paused_scan_misses_no_row_while_rows_move_and_the_table_grows(disk, begins_in_ram):
    table, rng = TieredTable(disk(1300 * KIB), 16), np.random.default_rng(0)
    old = np.arange(9000 if begins_in_ram else 30_000)
    fill(table, old, at_once=500)
    assert (table.disk_rows == 0) == begins_in_ram
    first, found, has_more = 0, [], True
    while has_more:
        found.append(table.scan(first, first := first + 2500))
        has_more = first < table.end
        assert len(found[-1]) <= 2500
        look_up([table], rng.choice(old, 1000))
        fill(table, np.unique(rng.choice(old, 500)))
        fill(table, np.arange(5000 if len(found) == 1 else 200) + (len(found) << 20))
    assert np.isin(old, np.concatenate(found)).all()
    assert table.disk_rows > 1000


@pytest.mark.parametrize("how", ["export", "lookups"])
def test_a_pass_over_the_whole_table_leaves_the_hot_rows_in_ram(disk, how):
    tier = disk(3 * MIB)
    table, hot = TieredTable(tier, 16), np.arange(0, 60_000, 10)
    fill(table, np.arange(60_000))
    for _ in range(5):
        fill(table, hot)
    for ids in np.split(np.arange(60_000), 120):
        rows = table.read(ids, 0, True) if how == "export" else look_up([table], ids)
        assert (rows.reshape(-1, 16)[1::10, 0] == ids[1::10]).all()
    misses = tier.misses
    look_up([table], hot)
    assert tier.misses == misses and table.disk_rows > 35_000


def test_a_table_that_comes_later_takes_ram_from_one_that_has_gone_cold(disk):
    tier = disk(4 * MIB)
    cold, hot = TieredTable(tier, 16), TieredTable(tier, 16)
    fill(cold, np.arange(40_000))
    for _ in range(6):
        fill(hot, np.arange(20_000))
    assert hot.disk_rows < 200 and cold.disk_rows > 25_000
    assert tier.ram_bytes == cold.ram_bytes + hot.ram_bytes <= 4 * MIB


def test_the_file_stays_near_its_live_rows_through_churn_and_shrinks_with_them(disk):
    tier, rng = disk(2 * MIB, tries_direct=False), np.random.default_rng(0)
    table, ids = TieredTable(tier, 16), np.arange(50_000)
    fill(table, ids, ADAM)
    for _ in range(60):
        fill(table, np.unique(rng.choice(ids, 2000)), ADAM)
    live_bytes = table.disk_rows * (4 * table.width + 20)
    assert os.fstat(disk.file.fileno()).st_size < 1.5 * live_bytes
    del table
    assert os.fstat(disk.file.fileno()).st_size == tier.file_bytes == 0


def test_a_full_file_refuses_new_ids_and_goes_on_training_the_others(disk):
    tier = disk(MIB, max_bytes=2 * MIB, tries_direct=False)
    table, twin, rng = TieredTable(tier, 16), SparseTable(16), np.random.default_rng(0)
    table.keeps_journal, ones = True, np.ones((500, 16), np.float32)
    for first in range(0, 60_000, 500):
        ids = np.concatenate([np.arange(first, first + 250), -rng.choice(5000, 250, False) - 1])
        _, refused = table.push(ADD, ids, ones)
        left_out = table.take_journal()[1]
        assert refused == len(left_out)
        twin.push(ADD, ids, ones)
        twin.erase(left_out)
        assert tier.ram_bytes <= 1.01 * MIB and tier.file_bytes <= 2 * MIB
    assert refused >= 250 and 20_000 < len(table) < 30_000
    assert contents(table) == contents(twin)
    table.erase(np.arange(10_000))
    assert table.push(ADD, np.arange(500) << 40, ones) == (None, 0)


def damage(file, how):
    """Opens the file anew, since the tier's descriptor takes only aligned writes."""
    with open(f"/proc/self/fd/{file.fileno()}", "r+b", buffering=0) as again:
        data = bytearray(again.read())
        again.seek(0)
        if how == "cut":
            again.truncate(len(data) // 2)
        elif how == "one bit":
            data[len(data) // 2 // 8192 * 8192 + 40] ^= 4
            again.write(data)
        else:
            again.write(data[8192:16384] + data[:8192])
        os.fsync(again.fileno())


@pytest.mark.parametrize("how", ["one bit", "cut", "blocks swapped"])
@pytest.mark.parametrize("call", ["lookup", "export", "push", "save"])
def test_damage_is_an_error_that_names_the_file_and_spares_other_tables(disk, how, call):
    tier, ids = disk(MIB), np.arange(20_000)
    table, other = TieredTable(tier, 16), TieredTable(tier, 16)
    fill(table, ids)
    damage(disk.file, how)
    calls = {
        "lookup": lambda: look_up([table], ids),
        "export": lambda: table.read(ids, 0, True),
        "push": lambda: fill(table, ids, at_once=len(ids)),
        "save": lambda: (table.begin_snapshot(), table.take_rows(len(ids))),
    }
    cause = "has been cut short" if how == "cut" else "has a damaged block at byte"
    for each in (calls[call], lambda: table.read(ids[-1:], 0, True), lambda: table.scan(0, 1)):
        with pytest.raises(StorageError, match=f"the spill file the-file .*{cause}"):
            each()
    fill(other, ids)
    assert (other.read(ids, 0, True)[:, 0] == ids).all()


def test_new_ids_and_shrinking_read_nothing(disk):
    table = TieredTable(disk(MIB), 16, pushes=0)
    fill(table, np.arange(20_000))
    os.ftruncate(disk.file.fileno(), 0)  # Any read would now fail.
    assert not look_up([table], np.arange(1, 50_000) << 20).any()
    fill(table, np.arange(1, 500) << 20)
    assert table.shrink(0, 5, 0) + table.shrink(1, NO_LIMIT, 2) > 50


@contextlib.contextmanager
def refusing_writes():
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def test_a_disk_that_takes_no_write_bounds_ram_and_is_used_again_once_it_does(disk):
    tier, rng = disk(2 * MIB, tries_direct=False), np.random.default_rng(0)
    table, ones = TieredTable(tier, 64), np.ones(200 * 64, np.float32)
    fill(table, np.arange(40_000), at_once=500)

    def push():
        ids = rng.choice(40_000, 200, False)
        return table.push_each([table], [200], ids, ADD, ones, ONE_THREAD)

    assert not any(push() for _ in range(60))
    with refusing_writes():
        problems, ram_bytes = [push() for _ in range(20)], tier.ram_bytes
    assert problems[-1] == [(0, None, -1)] and ram_bytes < 1.25 * 2 * MIB
    assert tier.room()[1] > 0 and push() == [] and tier.ram_bytes <= 2 * MIB


def test_a_snapshot_counts_shrunk_rows_and_lookups_do_not_make_it_grow_for_ever(disk):
    table = TieredTable(disk(16 * MIB, tries_direct=False), 64)
    fill(table, np.arange(120_000))
    table.begin_snapshot()
    for ids in np.split(np.arange(60_000), 60):
        for _ in range(2):
            assert (look_up([table], ids)[::64] == ids).all()
    copied = table.snapshot_row_bytes
    assert 4 * MIB < copied < 5 * MIB
    plain = SparseTable(64)
    fill(plain, np.arange(4000))
    plain.begin_snapshot()
    dropped = sum(plain.shrink(part, 0, 0) for part in range(_native.TABLE_PARTS))
    assert plain.snapshot_row_bytes == dropped * (16 + 4 * 64) > 0


def test_tables_with_blocks_of_different_sizes_share_the_files_room(disk):
    tier = disk(4 * MIB, max_bytes=6 * MIB, tries_direct=False)
    narrow, wide = TieredTable(tier, 8), TieredTable(tier, 64)
    for _ in range(2):
        fill(narrow, np.arange(100_000))
    narrow.erase(np.arange(1000, 100_000))
    for _ in range(400):
        tier.settle()
    fill(wide, np.arange(18_000), at_once=200)
    assert wide.disk_bytes > 2 * MIB and tier.file_bytes <= 6 * MIB


@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_a_forked_child_that_frees_a_table_leaves_the_parents_file_alone(disk):
    tables, ids = [TieredTable(disk(MIB), 16)], np.arange(20_000)
    fill(tables[0], ids)
    if (child := os.fork()) == 0:
        tables.clear()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (tables[0].read(ids, 0, True)[:, 0] == ids).all()
