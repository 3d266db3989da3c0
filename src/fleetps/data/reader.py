"""Feeds pieces of files to the native batcher."""

import gzip
import io
import logging
import os
import random
import reprlib
import zlib
from collections.abc import Iterator

from fleetps import _native
from fleetps._native import LINE_TICKETS, MAX_LINE_BYTES
from fleetps.data import faults
from fleetps.data.files import File, Piece
from fleetps.data.slots import FORMATS, Batch, Collator, Format, Slot, native_specs
from fleetps.errors import FleetError
from fleetps.util.locations import locate

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 18
_HEAD_BYTES = 1 << 13
_GZIP_MAGIC = b"\x1f\x8b"


class Reader:
    """One pass of one process. Batches and the shuffle buffer run on from piece to piece."""

    def __init__(
        self, slots: tuple[Slot, ...], format: Format, batch_size: int, buffer: int, seed: int
    ) -> None:
        self._slots, self._format, self._collator = slots, format, Collator(slots)
        self._names = frozenset(slot.name.encode() for slot in slots)
        text_format, specs = (
            0 if format == "parquet" else FORMATS.index(format),
            native_specs(slots),
        )
        self._batcher = _native.SlotBatcher(text_format, specs, batch_size, buffer, seed)
        self._shuffle = random.Random(seed) if buffer else None

    def batches(self, pieces: list[Piece], *, warns: bool, skip: int) -> Iterator[Batch]:
        """The first `skip` batches are parsed all the same, which restores the shuffle buffer."""
        for number, _ in enumerate(self._fill(pieces)):
            if number < skip:
                self._batcher.take()
            else:
                yield self._collator.take(self._batcher)
        if warns and not skip and self._format not in ("multislot", "parquet"):
            self._warn_of_absent_slots()

    def _fill(self, pieces: list[Piece]) -> Iterator[None]:
        """Yields whenever the batcher has a batch to take."""
        for piece in pieces:
            path = piece.file.path
            try:
                with locate(path).open("rb") as file:
                    _check_size(file, piece.file)
                    read = self._read_parquet if self._format == "parquet" else self._read_text
                    yield from read(file, piece)
            except EOFError:
                raise FleetError(
                    f"{path} is a gzip file that is cut short. Copy or write it again."
                ) from None
            except (gzip.BadGzipFile, zlib.error) as error:
                raise FleetError(
                    f"{path} is a damaged gzip file ({error}). Copy or write it again."
                ) from None
            except OSError as error:
                raise FleetError(
                    f"{path} cannot be read: {error.strerror}. Mend it or leave it out."
                ) from error
        while self._batcher.drain():
            yield

    def _warn_of_absent_slots(self) -> None:
        """A misspelt name is no error, since a slot may be empty."""
        if self._collator.samples and (absent := self._collator.empty_slots()):
            log.warning(
                "The slots %s had no id in the first reader's %d samples, or only their default. "
                "Check their names and format= against the files.",
                reprlib.repr(absent), self._collator.samples,
            )  # fmt: skip

    def _read_parquet(self, file: io.BufferedReader, piece: Piece) -> Iterator[None]:
        from fleetps.data import parquet  # pyarrow is an extra.

        for _ in parquet.load_each(self._batcher, file, piece, self._slots, self._shuffle):
            while self._batcher.fill():
                yield

    def _read_text(self, file: io.BufferedReader, piece: Piece) -> Iterator[None]:
        (path, size), start, end = piece
        is_gzip = file.peek(2).startswith(_GZIP_MAGIC)
        stream = gzip.GzipFile(fileobj=file) if is_gzip else file
        faults.check_head(path, stream.read(_HEAD_BYTES), self._format, self._names)
        stream.seek(0)
        if is_gzip:  # It has no byte to start from, so its readers take turns at its lines.
            self._batcher.start(start * LINE_TICKETS // size, end * LINE_TICKETS // size)
            first, blocks = 0, _blocks(stream, None)
        else:
            self._batcher.start(0, LINE_TICKETS)
            first = _seek_line(file, start)
            blocks = _blocks(file, end)
        for block in blocks:
            self._batcher.load(block)
            while (outcome := self._batcher.fill()) is True:
                yield
            if outcome:
                skipped = _count_lines(file, first)
                raise faults.bad_line(path, skipped, outcome, self._format, self._slots)


def _check_size(file: io.BufferedReader, measured: File) -> None:
    if (now := file.seek(0, os.SEEK_END)) != measured.size:
        raise FleetError(
            f"{measured.path} had {measured.size} bytes when the dataset was made, and has {now}, "
            "so readers would miss or repeat lines. Make the dataset once its files are complete."
        )
    file.seek(0)


def _seek_line(file: io.BufferedReader, start: int) -> int:
    """Goes to the first line that starts at or after `start`."""
    if start:
        file.seek(start - 1)
        if len(file.readline(MAX_LINE_BYTES + 1).removesuffix(b"\n")) > MAX_LINE_BYTES:
            file.seek(start - 1)  # The parser refuses that line.
    return file.tell()


def _blocks(stream: io.BufferedIOBase, end: int | None) -> Iterator[bytes]:
    """Whole lines, up to the last that starts before `end`. One that is too long is cut."""
    while True:
        size = BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - stream.tell())
        if size <= 0 or not (block := stream.read(size)):
            return
        yield block if block.endswith(b"\n") else block + stream.readline(MAX_LINE_BYTES + 1)


def _count_lines(file: io.BufferedReader, end: int) -> int:
    """The newlines before `end`. Only an error pays for this."""
    file.seek(0)
    sizes = (min(BLOCK_BYTES, end - start) for start in range(0, end, BLOCK_BYTES))
    return sum(file.read(size).count(b"\n") for size in sizes)
