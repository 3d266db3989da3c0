"""Which files there are, and which part of them falls to each reader."""

import bisect
import glob
import itertools
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from fleetps.errors import ConfigurationError
from fleetps.util.locations import locate
from fleetps.util.urls import Url

Path = str | os.PathLike[str]
_SNAP = 8  # A cut moves to a file's edge that is within one part in this many of a reader's share.


class File(NamedTuple):
    path: str  # It is absolute, or a URL.
    size: int


class Piece(NamedTuple):
    """A range of a file's bytes on disk, and never an empty one."""

    file: File
    start: int
    end: int


def find_files(files: Path | Iterable[Path]) -> tuple[File, ...]:
    """An entry is a pattern unless a file has that very name."""
    is_one = isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable)
    found: dict[str, File] = {}
    for entry in [files] if is_one else files:  # type: ignore[union-attr]
        if not isinstance(entry, str | os.PathLike):
            raise ConfigurationError(f"files holds {entry!r}. Pass paths or glob patterns.")
        where = locate(entry)
        for file in _in_store(where) if isinstance(where, Url) else _on_disk(str(where)):
            if found.setdefault(file.path, file) is not file:
                raise ConfigurationError(f"files names {file.path} twice. List each file once.")
    return tuple(found.values())


def _on_disk(name: str) -> list[File]:
    paths = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if not paths:
        raise ConfigurationError(f"no file matches {name!r} from {os.getcwd()}. Mend the path.")
    return [_measure(os.path.abspath(path)) for path in paths]


def _in_store(url: Url) -> list[File]:
    try:
        sizes = {url: url.stat().st_size} if url.is_file() else url.matches()
    except OSError as error:
        raise ConfigurationError(f"{url}: {error.strerror}. Mend that.") from None
    if not sizes:
        raise ConfigurationError(f"no file matches {url}. Mend the URL.")
    files = []
    for each, size in sizes.items():
        if size is None:
            raise _folder_error(each.text)
        files.append(File(each.text, size))
    return files


def _folder_error(path: str) -> ConfigurationError:
    return ConfigurationError(f"{path} is a folder. Name its files, as in '{path}/part-*'.")


def _measure(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise ConfigurationError(f"{path}: {error.strerror}. Mend it or leave it out.") from None
    if stat.S_ISDIR(status.st_mode):
        raise _folder_error(path)
    if not stat.S_ISREG(status.st_mode):
        raise ConfigurationError(
            f"{path} is a pipe or a device, which readers cannot share. Write it to a file."
        )
    return File(path, status.st_size)


def share_of(
    files: tuple[File, ...], worker: int, workers: int, process: int, processes: int
) -> list[Piece]:
    """Lays the files end to end, and cuts them into about equal runs of bytes.

    A worker's run does not depend on its number of processes, which workers need not agree on.
    The cuts follow the files' names, because machines list a folder in different orders. The
    pieces come in the order given.
    """
    by_name = sorted(files)
    edges = [0, *itertools.accumulate(file.size for file in by_name)]
    run = _part(range(edges[-1]), worker, workers, edges)
    run = _part(run, process, processes, edges)
    starts = dict(zip(by_name, edges, strict=False))
    pieces = (
        Piece(file, max(run.start - starts[file], 0), min(run.stop - starts[file], file.size))
        for file in files
    )
    return [piece for piece in pieces if piece.start < piece.end]


def _part(run: range, index: int, parts: int, edges: list[int]) -> range:
    def cut(index: int) -> int:
        even = run.start + len(run) * index // parts
        after = bisect.bisect_left(edges, even)
        edge = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - even))
        # A sliver of a gzipped file would cost its reader the decompression of all of it.
        is_near = abs(edge - even) * _SNAP * parts <= len(run)
        return edge if is_near and 0 < index < parts else even

    return range(cut(index), cut(index + 1))
