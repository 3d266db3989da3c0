"""A folder of files under a JSON manifest, which a save replaces wholly or not at all.

Each save writes a new folder of data, and then replaces the last manifest in one step: by a rename
in a file system, and by one write in an object store.
"""

import contextlib
import json
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from fleetps.errors import CheckpointError, FleetError
from fleetps.protocol.specs import Count
from fleetps.util.locations import Location, remove_tree, sync, write_durably
from fleetps.util.urls import Url

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 << 20

_ID = re.compile(r"[0-9a-f]{16}")
_BLOCK_BYTES = 1 << 20
_WRITERS = {
    "fleetps checkpoint": "save_persistables",
    "fleetps model": "save_inference_model",
    "fleetps delta": "save_inference_model(delta=True)",
}
_in_folder = threading.RLock()  # A save that is given up tidies, while its commit may still run.
# A store may carry out a write whose reply was lost, so the data of these saves must stay.
_may_be_committed: set[str] = set()


class File(Struct, kw_only=True):
    """A manifest's entry for one file in its data folder."""

    name: Annotated[str, Meta(pattern=r"^[a-z0-9-]{1,64}\.safetensors\Z")]
    bytes: Count
    crc32: Count


class Manifest(Struct, kw_only=True):
    """The fields that every format has. Each format adds `files` and its own."""

    id: Annotated[str, Meta(pattern=rf"^{_ID.pattern}\Z")]
    saved_at: Annotated[float, Meta(ge=0, lt=2**36)]

    def check(self) -> None:
        """Raises ValueError if the fields contradict each other."""

    def format_version(self) -> int:
        """The lowest version of its format that can hold it."""
        return 1


_Manifest = TypeVar("_Manifest", bound=Manifest)
_Location = TypeVar("_Location", bound=Location)


@dataclass(frozen=True)
class Format(Generic[_Manifest]):
    name: str
    version: int  # The latest. Every earlier one is read too.
    kind: type[_Manifest]

    def is_in(self, folder: Location) -> bool:
        """Whether the folder's manifest names this format. It may be damaged all the same."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if (path := folder / MANIFEST).stat().st_size <= MAX_MANIFEST_BYTES:
                return _format_of(json.loads(path.read_bytes())) == self.name
        return False

    def read(self, folder: Location) -> _Manifest:
        try:
            return self._read(folder)
        except OSError as error:
            raise os_error(error) from None

    def _read(self, folder: Location) -> _Manifest:
        if not (path := folder / MANIFEST).is_file():
            cause = "has nothing saved in it" if folder.is_dir() else "is not a folder"
            raise CheckpointError(
                f"{folder} {cause}: {path} is missing. Name a folder that {_WRITERS[self.name]} "
                "wrote."
            )
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"{path} is over {MAX_MANIFEST_BYTES:,} bytes, so it is not from fleetps. Name "
                "another folder."
            )
        return self.decode(path.read_bytes(), path)

    def decode(self, data: bytes, path: Location) -> _Manifest:
        try:
            fields = json.loads(data)
            self._require_own(fields, path)
            if (version := fields.get("version")) not in range(1, self.version + 1):
                raise CheckpointError(
                    f"{path} has format version {version!r:.20}, and this release reads version "
                    f"{self.version}{' and earlier' * (self.version > 1)}. Upgrade fleetps."
                )
            if fields.pop("checksum", None) != _checksum(fields):
                raise ValueError("its checksum does not match")
            manifest = msgspec.convert(fields, self.kind, str_keys=True)
            manifest.check()
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is cut or altered: {error}. Nothing was loaded. Use another copy of it."
            ) from None
        return manifest

    def encode(self, manifest: _Manifest) -> bytes:
        whole = {"format": self.name, "version": manifest.format_version()}
        whole |= msgspec.to_builtins(manifest, str_keys=True)
        return json.dumps(whole | {"checksum": _checksum(whole)}, indent=1).encode()

    def prepare(self, folder: Location, save_id: str) -> None:
        """Makes the folder for the data, after clearing away those of saves that crashed."""
        with _in_folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._require_replaceable(folder)
            self.tidy(folder)
            data_folder(folder, save_id).mkdir()

    def commit(self, folder: Location, manifest: _Manifest, spared: str | None = None) -> None:
        """Until the manifest is replaced, the folder holds the last save; after it, this one."""
        data, encoded = data_folder(folder, manifest.id), self.encode(manifest)
        self.decode(encoded, data / MANIFEST)  # Never replace a good one with a bad one.
        with _in_folder:
            self._require_replaceable(folder)
            if isinstance(folder, Url):
                _may_be_committed.add(manifest.id)
                write_durably(folder / MANIFEST, encoded)
                _may_be_committed.remove(manifest.id)
            else:
                _rename_manifest_in(folder, data_folder(folder, manifest.id), encoded)
            self.tidy(folder, spared)

    def tidy(self, folder: Location, spared: str | None = None) -> None:
        """Removes the data of all saves but the manifest's and the one whose id is `spared`.

        Under a damaged manifest, all stays.
        """
        with _in_folder, contextlib.suppress(FleetError, OSError):
            kept = self.read(folder).id if (folder / MANIFEST).exists() else None
            for save_id in _saves_in(folder) - {kept, spared} - _may_be_committed:
                remove_tree(data_folder(folder, save_id))

    def _require_replaceable(self, folder: Location) -> None:
        """A manifest that is not JSON counts as a damaged one of ours only beside our data."""
        if not (path := folder / MANIFEST).exists():
            return
        manifest: object = None
        try:
            if path.stat().st_size <= MAX_MANIFEST_BYTES:
                manifest = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            if _saves_in(folder):
                return
        self._require_own(manifest, path)

    def _require_own(self, manifest: object, path: Location) -> None:
        if (name := _format_of(manifest)) == self.name:
            return
        cause = "is not from fleetps"
        if name in _WRITERS:
            cause = f"is from {_WRITERS[name]}, not {_WRITERS[self.name]}"
        raise CheckpointError(f"{path} {cause}. Name another folder.")


def new_id() -> str:
    return os.urandom(8).hex()


def data_folder(folder: _Location, save_id: str) -> _Location:
    if not _ID.fullmatch(save_id):
        raise ValueError(f"{save_id!r:.40} is no save's id")
    return cast(_Location, folder / f"shards-{save_id}")


def name_save(folder: Location, manifest: Manifest) -> str:
    return f"{folder}, saved at {name_time(manifest.saved_at)}"


def name_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def crc32_of(path: Location) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def check_file(
    data: Location, entry: File, reads_it: bool, shown_as: Location | None = None
) -> None:
    """An error names the file in `shown_as`, if that is where `data` was copied from."""
    path, shown = data / entry.name, (shown_as or data) / entry.name
    if not path.is_file():
        raise damaged(shown, "is missing")
    if (size := path.stat().st_size) != entry.bytes:
        raise damaged(shown, f"has {size:,} bytes, where {entry.bytes:,} were saved")
    if reads_it:
        _compare(shown, crc32_of(path), entry)


def check_files(folder: Location, save_id: str, files: Iterable[File], reads_them: bool) -> None:
    """Checks the files' sizes, and with `reads_them` their checksums."""
    for entry in files:
        check_file(data_folder(folder, save_id), entry, reads_them)


def read_file(data: Location, entry: File) -> bytes:
    check_file(data, entry, reads_it=False)
    content: bytes = (data / entry.name).read_bytes()
    _compare(data / entry.name, zlib.crc32(content), entry)
    return content


def damaged(path: Location, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} {cause}. Use another copy of its folder, or an older one.")


def os_error(error: OSError) -> CheckpointError:
    cause = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
    return CheckpointError(
        f"{error.filename or 'a file'}: {cause}. Nothing that was saved before is harmed. Mend "
        "that, or name another folder."
    )


def _rename_manifest_in(folder: Path, data: Path, encoded: bytes) -> None:
    write_durably(data / MANIFEST, encoded)
    for changed in (data, folder):
        sync(changed)
    (data / MANIFEST).replace(folder / MANIFEST)
    sync(folder)
    with contextlib.suppress(PermissionError):  # This user may not be allowed to open it.
        sync(folder.parent)


def _saves_in(folder: Location) -> set[str]:
    """The ids of its data folders."""
    names = (data.name.removeprefix("shards-") for data in folder.glob("shards-*"))
    return set(filter(_ID.fullmatch, names))


def _format_of(manifest: object) -> str:
    name = manifest.get("format") if isinstance(manifest, dict) else None
    return name if isinstance(name, str) else ""


def _compare(path: Location, crc32: int, entry: File) -> None:
    if crc32 != entry.crc32:
        raise damaged(path, "was altered: its checksum does not match")


def _checksum(manifest: dict[str, Any]) -> int:
    """It covers the content, so that it survives another indentation or line ending."""
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
