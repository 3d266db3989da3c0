"""Where a server may keep checkpoints, and the folders of the saves that it makes by itself."""

import os
import re
import shutil
from pathlib import Path

from fleetps.errors import CheckpointError
from fleetps.formats.folder import MANIFEST
from fleetps.protocol.messages import Folder
from fleetps.protocol.placement import ShardId
from fleetps.server.options import Options


def resolve(options: Options, asked: Folder) -> Path:
    """The folder that a worker means, if this server may use it."""
    path = asked.path
    if "\0" in path + asked.cwd or not path:
        raise CheckpointError(f"{path!r} is no folder's name. Pass a path.")
    if options.folder is None and options.any_path:
        return Path(os.path.realpath(Path(asked.cwd, path)))
    if options.folder is None:
        raise CheckpointError(
            f"this server was given no folder for checkpoints, so it refuses {path}. Start it "
            "with --checkpoint-dir DIR, or with FLEETPS_CHECKPOINT_DIR set."
        )
    root = Path(os.path.realpath(options.folder))
    if not (folder := Path(os.path.realpath(root / path))).is_relative_to(root):
        raise CheckpointError(
            f"{path} is outside {root}, the folder that this server was given for checkpoints. "
            "Name a folder under it; a relative path starts there."
        )
    return folder


def own_folder(root: Path, shard: ShardId) -> Path:
    return root / f"server-{shard.number}-of-{shard.total}"


def own_folders(root: Path) -> list[Path]:
    """The folders of own saves, of any shard, that hold a whole save."""
    found = (p for p in root.glob("server-*") if re.fullmatch(r"server-\d+-of-\d+", p.name))
    return sorted(folder for folder in found if own_saves(folder))


def own_saves(folder: Path) -> list[Path]:
    """The whole saves in one shard's folder, oldest first."""
    return [save for save in _numbered(folder) if (save / MANIFEST).is_file()]


def saves_of(root: Path, shard: ShardId) -> list[Path]:
    if saves := own_saves(own_folder(root, shard)):
        return saves
    if others := [f.name for f in own_folders(root) if not f.name.endswith(f"-of-{shard.total}")]:
        raise CheckpointError(
            f"{root} has the saves of {others[0]}, but this is server {shard.number} of "
            f"{shard.total}. A server's own saves load only in the same place: keep the number of "
            "servers, or move them away. What save_persistables wrote loads on any number."
        )
    return []


def next_own_save(folder: Path) -> Path:
    return folder / f"{max((int(save.name) for save in _numbered(folder)), default=0) + 1:06d}"


def keep_last(folder: Path, count: int) -> None:
    kept = own_saves(folder)[-count:]
    for save in _numbered(folder):
        if save not in kept:
            (save / MANIFEST).unlink(missing_ok=True)  # It goes first, so no rest looks whole.
            shutil.rmtree(save, ignore_errors=True)


def _numbered(folder: Path) -> list[Path]:
    saves = (path for path in folder.glob("*") if re.fullmatch(r"[0-9]{6,18}", path.name))
    return sorted(saves, key=lambda path: int(path.name))
