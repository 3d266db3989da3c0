"""A file or a folder in a store that fsspec reaches, with the methods of `Path` that fleetps uses.

Every failure is an `OSError` that names the URL. fsspec finds the credentials by itself.
"""

import contextlib
import errno
import fnmatch
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fleetps.errors import ConfigurationError

_READ_AHEAD_BYTES = 8 << 20


@dataclass(frozen=True)
class Url:
    text: str  # It has no slash at its end.

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def scheme(self) -> str:
        return self.text.partition("://")[0]

    def stat(self) -> SimpleNamespace:
        with self._store() as (store, path):
            return SimpleNamespace(st_size=store.info(path)["size"])

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> list["Url"]:
        with contextlib.suppress(FileNotFoundError), self._store() as (store, path):
            entries = (entry.rstrip("/") for entry in store.ls(path, detail=False))
            return [self / entry.rpartition("/")[2] for entry in entries if entry != path]
        return []

    def glob(self, pattern: str) -> list["Url"]:
        """The pattern is for one name."""
        return [entry for entry in self.iterdir() if fnmatch.fnmatchcase(entry.name, pattern)]

    def matches(self) -> dict["Url", int | None]:
        """Takes the URL for a pattern. Gives each match's size, or None if it is a folder."""
        with self._store() as (store, path):
            found, host = store.glob(path, detail=True), self.text.removesuffix(path)
        return {
            Url(host + name): None if info["type"] == "directory" else info["size"]
            for name, info in sorted(found.items())
        }

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A path that starts with a bucket needs no folders, and must not create that bucket."""
        with self._store() as (store, path):
            if path.startswith("/"):
                store.makedirs(path, exist_ok=True)

    def open(self, mode: str) -> io.BufferedReader:
        assert mode == "rb"
        with self._store() as (store, path):
            file = store.open(path, mode, block_size=_READ_AHEAD_BYTES)
        return io.BufferedReader(_Stream(self, file))

    def read_bytes(self) -> bytes:
        with self._store() as (store, path):
            return bytes(store.cat_file(path))

    def write_bytes(self, data: bytes | memoryview) -> None:
        with self._store() as (store, path):
            store.pipe_file(path, bytes(data))

    def upload(self, source: Path) -> None:
        with self._store() as (store, path):
            store.put_file(str(source), path)

    def download(self, target: Path) -> None:
        with self._store() as (store, path):
            store.get_file(path, str(target))

    def unlink(self, missing_ok: bool) -> None:
        assert missing_ok
        with contextlib.suppress(FileNotFoundError), self._store() as (store, path):
            store.rm_file(path)

    def remove_tree(self) -> None:
        """fsspec's own `rm` would take a bracket or a star in the path for a pattern."""
        with self._store() as (store, path):
            for file in store.find(path):
                store.rm_file(file)
            with contextlib.suppress(Exception):  # Most stores have no folder to remove.
                store.rm_file(path)

    def _kind(self) -> str | None:
        """fsspec's own `exists` would take a store that does not answer for a missing file."""
        with contextlib.suppress(FileNotFoundError), self._store() as (store, path):
            return str(store.info(path)["type"])
        return None

    @contextlib.contextmanager
    def _store(self) -> Iterator[tuple[Any, str]]:
        try:
            from fsspec.core import url_to_fs

            # Other processes change the store, so no listing may be kept.
            with _naming(self, ImportError):
                found = url_to_fs(self.text, use_listings_cache=False)
        except ImportError as error:
            cure = f"{str(error).rstrip('.')}."
            if self.scheme in ("s3", "s3a"):
                cure = "Install s3fs, or fleetps with its extra: pip install '.[s3]'."
            raise ConfigurationError(f"{self} needs a package that is missing. {cure}") from None
        with _naming(self):
            yield found


class _Stream(io.RawIOBase):
    def __init__(self, url: Url, file: Any) -> None:
        self._url, self._file = url, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with _naming(self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


@contextlib.contextmanager
def _naming(url: Url, *unchanged: type[Exception]) -> Iterator[None]:
    """Each store's library has exceptions of its own."""
    try:
        yield
    except unchanged:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file or bucket", url.text) from None
    except Exception as error:
        cause = f"{type(error).__name__} from the store ({str(error).rstrip('.'):.300})"
        raise OSError(errno.EIO, cause, url.text) from None
