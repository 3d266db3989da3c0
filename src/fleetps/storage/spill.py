"""A server's spill file, which takes the rows that its memory limit leaves no room for."""

import errno
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fleetps import _native
from fleetps.errors import ConfigurationError
from fleetps.protocol.specs import Ids
from fleetps.util.text import name_bytes

_DEFAULT_DISK_SHARE = 0.8
_MIN_BYTES = 1 << 16


class Spill:
    """The file has no name in its folder, so the system removes it when the process ends."""

    def __init__(self, folder: Path, max_bytes: int | None, budget: _native.Budget) -> None:
        """The tables keep their RAM within the limit of `budget`."""
        if max_bytes is not None and max_bytes < _MIN_BYTES:
            raise ConfigurationError(
                f"--max-spill (FLEETPS_MAX_SPILL) is {name_bytes(max_bytes)}, which holds no rows. "
                "Give a size with its unit, such as 500G."
            )
        self.folder = folder = folder.absolute()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.max_bytes = max_bytes or int(_DEFAULT_DISK_SHARE * shutil.disk_usage(folder).free)
            with tempfile.TemporaryFile(dir=folder, prefix="fleetps-spill-", buffering=0) as file:
                name = f"{folder}/#{os.fstat(file.fileno()).st_ino}"  # As /proc and lsof show it.
                self.tier = _native.DiskTier(budget, file.fileno(), name, self.max_bytes)
        except (OSError, RuntimeError) as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error
            raise ConfigurationError(
                f"--spill-dir (FLEETPS_SPILL_DIR) is {folder}, where this server cannot make its "
                f"spill file: {getattr(cause, 'strerror', cause)}. Name a folder that it may write "
                "to, on a local SSD."
            ) from None

    @property
    def free_bytes(self) -> int:
        ram, disk, index = self.tier.room()
        return max(0, ram + disk * (index > 0))

    def has_room(
        self, rows: int, nbytes: int, in_ram: int, replaced: Sequence[_native.SparseTable] = ()
    ) -> bool:
        """Whether it can take so many rows, whose tables' `nbytes` add up to `nbytes`.

        Another `in_ram` bytes cannot go to disk, and the `replaced` tables make way.
        """
        ram, disk, index = self.tier.room()
        for table in replaced:
            ram += table.ram_bytes
            index += table.disk_rows * _native.DISK_ENTRY_BYTES + int(
                table.bytes_for(0, table.waiting)
            )
            disk += _disk_bytes(table.disk_rows, table.disk_rows * table.row_bytes)
        if nbytes <= ram - in_ram:
            return True
        pinned = in_ram + rows * _native.DISK_ENTRY_BYTES
        share_on_disk = 1 - (ram - pinned) / max(nbytes, 1)
        return pinned <= index and share_on_disk * _disk_bytes(rows, nbytes) <= disk

    def read_ahead(self, tables: list[_native.SparseTable], counts: list[int], ids: Ids) -> None:
        """Starts reading the rows of a pull, which the server will answer after a push."""
        _native.TieredTable.read_ahead(tables, counts, ids)

    def describe_fullness(self) -> str:
        held = f"its spill file in {self.folder} has {name_bytes(self.tier.file_bytes)}"
        error = self.tier.write_error
        if error and error != errno.EFBIG:
            return f"{held}, and cannot grow: {os.strerror(error)}"
        if not error and self.tier.room()[2] < _native.DISK_ENTRY_BYTES:
            return f"{held}, but the index of the rows there fills that memory"
        return f"{held}, of {name_bytes(self.max_bytes)} or what that disk has free"

    def status(self) -> dict[str, Any]:
        """docs/watching.md lists the fields."""
        hits, misses = self.tier.hits, self.tier.misses
        return {
            "folder": str(self.folder),
            "bytes": self.tier.file_bytes,
            "limit_bytes": self.max_bytes,
            "hits": hits,
            "misses": misses,
            "hit_rate": hits / (hits + misses) if hits + misses else None,
        }


def _disk_bytes(rows: int, nbytes: int) -> int:
    return nbytes - rows * _native.BYTES_SAVED_ON_DISK
