"""Where files lie: at a local path or at a URL. These are the operations in which those differ."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from fleetps.errors import ConfigurationError
from fleetps.util.urls import Url

Location = Path | Url
PathOrUrl = str | os.PathLike[str]

_URL = re.compile(r"([a-z][a-z0-9+.:-]*)://(.*)", re.IGNORECASE | re.DOTALL)
_URL_IN_A_PATH = re.compile(r"([a-z][a-z0-9]+):/", re.IGNORECASE)


def locate(name: PathOrUrl) -> Location:
    """Reads a name as a user gave it. It expands `~`, and touches no file."""
    if not (match := _URL.fullmatch(text := os.fsdecode(name))):
        if (match := _URL_IN_A_PATH.match(text)) and _is_scheme(match[1]):
            raise ConfigurationError(
                f"a path starts with {match[0]!r}, as a URL does that went through pathlib.Path. "
                f"Pass the URL as a string that starts with {match[0] + '/'!r}. For a local folder "
                "of that name, give its absolute path."
            )
        return Path(os.path.expanduser(text))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "file":
        if not (path := rest.removeprefix("localhost")).startswith("/"):
            raise ConfigurationError(f"{text!r} names a host. Write file:///folder, or a path.")
        return Path(unquote(path))
    if re.match(r"[^/]*:[^/]*@|[^/]*:(?!\d*(/|$)).*@", rest) or re.search(r"\?[^/]*=", rest):
        raise ConfigurationError(
            f"a URL that starts with {scheme}:// has a password or a query in it, which would "
            "reach logs and servers. Leave it out, and give credentials through the environment or "
            "fsspec's configuration."
        )
    if ":" in scheme or not rest.strip("/") or {".", ".."} & set(unquote(rest).split("/")):
        raise ConfigurationError(
            f"{text!r} is not a plain URL. Write it as in s3://bucket/folder, with one scheme and "
            "no '.' or '..' among its names."
        )
    return Url(f"{scheme}://{re.sub('/+', '/', rest).rstrip('/')}")


def _is_scheme(name: str) -> bool:
    from fsspec import available_protocols  # A server seldom needs it, and starts faster without.

    return name.lower() in (*available_protocols(), "abfss")  # adlfs registers that by itself.


def real(location: Location) -> Location:
    return location if isinstance(location, Url) else Path(os.path.realpath(location))


def write_durably(path: Location, data: bytes | memoryview) -> None:
    if isinstance(path, Url):
        return path.write_bytes(data)
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # A failed write does not name its file.
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def staged(path: Location) -> Iterator[Path]:
    """Yields a local path to write in any order. After the block, `path` holds that durably."""
    if isinstance(path, Path):
        yield path
        return sync(path)
    with tempfile.TemporaryDirectory(prefix="fleetps-") as scratch:
        yield (local := Path(scratch, path.name))
        path.upload(local)


def sync(path: Location) -> None:
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_tree(folder: Location) -> None:
    """Removes what it can. The next save tries again."""
    if isinstance(folder, Path):
        return shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.remove_tree()


def is_shared(folder: Location) -> bool:
    """Whether this machine sees a folder that another has made. A URL is the same for all.

    NFS remembers for up to a minute that a name was missing. It never answers `mkdir` from that
    memory, and forgets it on learning that the name exists.
    """
    if isinstance(folder, Url) or folder.is_dir():
        return True
    for each in [*reversed(folder.parents), folder]:
        if not each.is_dir():
            with contextlib.suppress(OSError):
                each.mkdir()
                each.rmdir()
                return False
    return folder.is_dir()
