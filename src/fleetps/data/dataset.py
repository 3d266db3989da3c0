"""Slot files as a torch dataset."""

import importlib
import json
import os
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from fleetps.data.files import Path, find_files, share_of
from fleetps.data.reader import Reader
from fleetps.data.slots import FORMATS, Batch, Format, Slot, check_slots
from fleetps.errors import ConfigurationError
from fleetps.launch.ranks import current_rank
from fleetps.util.env import in_range

MAX_SAMPLES = 1 << 30  # In a batch, and in the shuffle buffer.


class SlotDataset(IterableDataset[Batch]):
    """Reads Paddle's slot files, libsvm or Parquet as batches for `SparseEmbeddingBag`.

        slots = [fleetps.DenseSlot("click"), fleetps.SparseSlot("tags")]
        dataset = fleetps.SlotDataset("logs/part-*", slots, format="slot:value", batch_size=512)
        for batch in DataLoader(dataset, batch_size=None, num_workers=2):
            loss = criterion(head(bag(*batch["tags"])), batch["click"])

    A batch is a dict by slot name: float32 `[samples, width]` for a dense slot, and `Bags` for a
    sparse one. Between them, the job's workers and their DataLoader processes read every line
    once. Each of these readers may end on a short batch, and some have more batches than others.

    Args:
        files: Paths, URLs or glob patterns, one or many. Every worker must name the same files.
        slots: `DenseSlot`s and `SparseSlot`s. MultiSlot files need them all, in the file's order;
            the other formats skip a slot that is not declared.
        format: "multislot", "slot:value", "value:slot", "libsvm" or "parquet". Text may be gzipped.
        batch_size: Samples in a batch.
        shuffle_buffer: Samples that each reader holds and draws from at random. With any, it also
            takes its files in a random order. 0 keeps the order of the files and their lines.
        seed: With the epoch, it settles the shuffle. Workers need not agree on it.
        split_over_workers: False has this worker read all of `files`: to evaluate by itself, or
            because the files are its own. Its DataLoader processes still share them.
    """

    def __init__(
        self,
        files: Path | Iterable[Path],
        slots: Iterable[Slot],
        *,
        format: Format,
        batch_size: int,
        shuffle_buffer: int = 0,
        seed: int = 0,
        split_over_workers: bool = True,
    ) -> None:
        if format not in FORMATS:
            raise ConfigurationError(f"format is {format!r}. Use one of {FORMATS}.")
        if format == "parquet":
            importlib.import_module("fleetps.data.parquet")  # It refuses if pyarrow is missing.
        self._format, self._slots = format, check_slots(slots, format)
        self._batch_size = in_range(batch_size, "batch_size", 1, MAX_SAMPLES)
        self._shuffle_buffer = in_range(shuffle_buffer, "shuffle_buffer", 0, MAX_SAMPLES)
        self._seed = in_range(seed, "seed", -(2**63), 2**64 - 1)
        self._split_over_workers = split_over_workers
        self._files = find_files(files)
        if split_over_workers and not self._files:  # `get_file_shard` may leave a worker none.
            raise ConfigurationError("files is empty. Pass at least one path or glob pattern.")
        # Shared, so that a DataLoader's persistent processes see `set_epoch`.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._senders_place, self._unpickled_by = (0, 1), 0
        # The folder is left out, since it may be mounted elsewhere after a restart.
        listing = [(os.path.basename(path), size) for path, size in self._files]
        self._files_checksum = zlib.crc32(json.dumps(listing).encode())
        # Each of these two is an epoch and a number of batches.
        self._progress: list[int] | None = None
        self._resumed: tuple[int, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle of the passes that start after this call. It is 0 at first."""
        self._epoch.fill_(in_range(epoch, "epoch", 0, 2**63 - 1))

    def __iter__(self) -> Iterator[Batch]:
        (epoch, skip), self._resumed = self._resumed or (int(self._epoch), 0), None
        worker, workers, process, processes = self._reader_place()
        pieces = share_of(self._files, worker, workers, process, processes)
        shuffle = random.Random(f"{self._seed} {epoch} {worker} {process}")
        if self._shuffle_buffer:
            shuffle.shuffle(pieces)
        sizes = self._batch_size, self._shuffle_buffer
        reader = Reader(self._slots, self._format, *sizes, shuffle.getrandbits(64))
        self._progress = progress = [epoch, skip]
        return _counted(reader.batches(pieces, warns=worker == process == 0, skip=skip), progress)

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come in its latest pass, as plain numbers.

        torchdata's `StatefulDataLoader` calls it in each of its processes.
        """
        epoch, batches = self._resumed or self._progress or (int(self._epoch), 0)
        return self._settings() | {"epoch": epoch, "batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass go on from there, with that pass's shuffle. Later ones are whole."""
        if not isinstance(state, Mapping):
            raise ConfigurationError(f"state is a {type(state).__name__}. Pass a state_dict().")
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise ConfigurationError(
                    f"the state is that of a SlotDataset with {name}={state.get(name)!r:.40}, and "
                    f"this one has {value}, so it would give other batches. Resume with the same "
                    "files, settings, and numbers of workers and DataLoader processes."
                )
        epoch, batches = (in_range(state.get(n), n, 0, 2**63 - 1) for n in ("epoch", "batches"))
        self._resumed = epoch, batches

    def _settings(self) -> dict[str, int]:
        """All that settles which batches a reader gives, besides the epoch."""
        place = zip(
            ("worker", "workers", "process", "processes"), self._reader_place(), strict=True
        )
        return dict(place, files_checksum=self._files_checksum, **self._order_settings)

    @property
    def _order_settings(self) -> dict[str, int]:
        return {
            "batch_size": self._batch_size,
            "shuffle_buffer": self._shuffle_buffer,
            "seed": self._seed if self._shuffle_buffer else 0,
        }

    def _reader_place(self) -> tuple[int, int, int, int]:
        loader = get_worker_info()
        return *self._place(), *((loader.id, loader.num_workers) if loader else (0, 1))

    def _place(self) -> tuple[int, int]:
        """This worker's index, and the number of workers that share the files."""
        if not self._split_over_workers:
            return 0, 1
        if get_worker_info() and self._unpickled_by == os.getpid():
            return self._senders_place
        rank = current_rank()
        return rank.worker_index, rank.worker_num

    # A spawned DataLoader process never sees a `fleet.init(role_maker)` under the main guard, and
    # would take itself for the only worker.
    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_senders_place": self._place()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _unpickled_by=os.getpid())
        self._epoch.share_memory_()


def _counted(batches: Iterator[Batch], progress: list[int]) -> Iterator[Batch]:
    for batch in batches:
        progress[1] += 1
        yield batch
