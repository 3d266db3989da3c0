"""Keeps a copy of an export from a URL on this machine, since only local files can be mapped."""

import contextlib
import hashlib
import tempfile
import time
from pathlib import Path

from fleetps.errors import CheckpointError
from fleetps.formats.export import ExportManifest
from fleetps.formats.folder import check_file, check_files, data_folder
from fleetps.util import env
from fleetps.util.locations import remove_tree
from fleetps.util.urls import Url

_ABANDONED_S = 86_400  # A download that has stood still this long was killed.


def fetch(url: Url, saved: ExportManifest, verify: bool) -> Path:
    """Returns a local data folder with the export's files. Any number of processes may call."""
    cache = Path(env.text("XDG_CACHE_HOME") or Path.home() / ".cache", "fleetps")
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        (root := cache / hashlib.sha256(url.text.encode()).hexdigest()[:32]).mkdir(exist_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"{url} cannot be copied to {cache}: {error.strerror}. Set XDG_CACHE_HOME to a folder "
            "that this user can write."
        ) from None
    if (data := data_folder(root, saved.id)).is_dir():
        with contextlib.suppress(CheckpointError):
            check_files(root, saved.id, saved.files, verify)
            return data
        remove_tree(data)
    for other in root.iterdir():  # A process that has mapped an older copy keeps it.
        with contextlib.suppress(FileNotFoundError):
            is_old = other.name.startswith("shards-") and other != data
            if is_old or time.time() - other.stat().st_mtime > _ABANDONED_S:
                remove_tree(other)
    _download(data_folder(url, saved.id), saved, data)
    return data


def _download(source: Url, saved: ExportManifest, data: Path) -> None:
    partial = Path(tempfile.mkdtemp(prefix="download-", dir=data.parent))
    try:
        for entry in saved.files:
            check_file(source, entry, reads_it=False)
            (source / entry.name).download(partial / entry.name)
            check_file(partial, entry, reads_it=True, shown_as=source)
        try:
            partial.rename(data)
        except OSError:
            if not data.is_dir():  # Otherwise another process was first.
                raise
    finally:
        remove_tree(partial)
