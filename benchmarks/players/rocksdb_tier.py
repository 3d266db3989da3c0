"""What RocksDB would add to a server, as the disk tier behind its table: `rocksdb_tier.py BYTES`.

It gets that much memory, and the best use of it: most holds exactly the hottest rows of CTR-26, at
no cost. The rest is RocksDB's filters, indexes and write buffers. A step reads the other rows in
one MultiGet, and writes them back in one batch. Its files bypass the page cache, as fleetps's does.
The "loss" is the mean of the last rows written, which every write lowers by 1.
"""

import sys
from collections.abc import Callable

import ctr26
import numpy as np
import rocksdict
import seat
from ctr26 import DIM, IDS_A_SLOT, SLOTS, Batch

WIDTH, ROW_BYTES_IN_RAM = 3 * DIM + 2, 12 * DIM + 40  # Adam's state, a step and a count.
ROWS_A_FILE, CACHE_BYTES, BUFFER_BYTES = 500_000, 80 << 20, 16 << 20
hot_rows = (int(sys.argv[1]) - CACHE_BYTES - 2 * BUFFER_BYTES) // ROW_BYTES_IN_RAM
is_cold = np.ones(IDS_A_SLOT, bool)
is_cold[ctr26.by_popularity()[: hot_rows // SLOTS]] = False

blocks = rocksdict.BlockBasedOptions()
blocks.set_bloom_filter(10, False)
blocks.set_block_cache(rocksdict.Cache(8 << 20))  # Filters and indexes take the rest, beside it.
options = rocksdict.Options(raw_mode=True)
options.set_block_based_table_factory(blocks)
options.set_compression_type(rocksdict.DBCompressionType.none())
options.set_write_buffer_size(BUFFER_BYTES)
options.set_use_direct_reads(True)
options.set_use_direct_io_for_flush_and_compaction(True)
options.set_level_compaction_dynamic_level_bytes(True)
database, unlogged = rocksdict.Rdict("rocksdb", options), rocksdict.WriteOptions()
unlogged.disable_wal = True


def keys_of(ids: np.ndarray) -> list[bytes]:
    return ids.astype(">u8").view("V8").tolist()


def fill() -> None:
    zeros, moving = bytes(4 * WIDTH), rocksdict.IngestExternalFileOptions()
    moving.set_move_files(True)
    for first in range(0, SLOTS * IDS_A_SLOT, ROWS_A_FILE):
        ids, writer = np.arange(first, first + ROWS_A_FILE), rocksdict.SstFileWriter(options)
        writer.open(name := f"{first}.sst")
        for key in keys_of(ids[is_cold[ids % IDS_A_SLOT]]):
            writer[key] = zeros
        writer.finish()
        database.ingest_external_file([name], moving)


def prepare(batches: Batch) -> list[list[bytes]]:
    return [keys_of(np.unique(ids[is_cold[ids % IDS_A_SLOT]])) for ids in batches.ids]


def train(steps: list[list[bytes]]) -> Callable[[], float]:
    for keys in steps:
        rows = np.frombuffer(b"".join(database[keys]), np.float32) - 1
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, row in zip(keys, rows.view(f"V{4 * WIDTH}").tolist(), strict=True):
            batch.put(key, row)
        database.write(batch, unlogged)
    return lambda: float(rows.mean())


fill()
seat.play(prepare, train, hot_rows)
