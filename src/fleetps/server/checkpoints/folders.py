"""Where a server may keep checkpoints, and the folders of the saves that it makes by itself."""

import re
from pathlib import Path

from fleetps.errors import CheckpointError
from fleetps.formats.folder import MANIFEST
from fleetps.protocol.messages import Folder
from fleetps.protocol.placement import ShardId
from fleetps.server.options import Options
from fleetps.util.locations import Location, locate, real, remove_tree


def resolve(options: Options, asked: Folder) -> Location:
    """The folder that a worker means, if this server may use it."""
    path = asked.path
    if "\0" in path + asked.cwd or not path:
        raise CheckpointError(f"{path!r} is no folder's name. Pass a path.")
    wanted = locate(path)
    if options.folder is None and options.any_path:
        return real(Path(asked.cwd, wanted)) if isinstance(wanted, Path) else wanted
    if options.folder is None:
        raise CheckpointError(
            f"this server was given no folder for checkpoints, so it refuses {path}. Start it "
            "with --checkpoint-dir DIR, or with FLEETPS_CHECKPOINT_DIR set."
        )
    root = real(options.folder)
    if isinstance(wanted, Path) and not wanted.is_absolute():
        wanted = locate(f"{root}/{wanted}") if wanted.parts else root
    if not f"{(folder := real(wanted))}/".startswith(f"{str(root).rstrip('/')}/"):
        raise CheckpointError(
            f"{path} is outside {root}, the folder that this server was given for checkpoints. "
            "Name a folder under it; a relative path starts there."
        )
    return folder


def own_folder(root: Location, shard: ShardId) -> Location:
    return root / f"server-{shard.number}-of-{shard.total}"


def own_folders(root: Location) -> list[Location]:
    """The folders of own saves, of any shard, that hold a whole save."""
    found = (p for p in root.glob("server-*") if re.fullmatch(r"server-\d+-of-\d+", p.name))
    return sorted(filter(own_saves, found), key=str)


def count_saved_shards(root: Location) -> int | None:
    """How many shards the job had whose own saves lie there, if any do."""
    return next((int(folder.name.rpartition("-")[2]) for folder in own_folders(root)), None)


def own_saves(folder: Location) -> list[Location]:
    """The whole saves in one shard's folder, oldest first."""
    return [save for save in _numbered(folder) if (save / MANIFEST).is_file()]


def saves_of(root: Location, shard: ShardId) -> list[Location]:
    if saves := own_saves(own_folder(root, shard)):
        return saves
    if others := [f.name for f in own_folders(root) if not f.name.endswith(f"-of-{shard.total}")]:
        raise CheckpointError(
            f"{root} has the saves of {others[0]}, but this is server {shard.number} of "
            f"{shard.total}. A server's own saves load only in the same place: keep the number of "
            "servers, or move them away. What save_persistables wrote loads on any number."
        )
    return []


def next_own_save(folder: Location) -> Location:
    return folder / f"{max((int(save.name) for save in _numbered(folder)), default=0) + 1:06d}"


def keep_last(folder: Location, count: int) -> None:
    kept = own_saves(folder)[-count:]
    for save in _numbered(folder):
        if save not in kept:
            (save / MANIFEST).unlink(missing_ok=True)  # It goes first, so no rest looks whole.
            remove_tree(save)


def _numbered(folder: Location) -> list[Location]:
    saves = (path for path in folder.glob("*") if re.fullmatch(r"[0-9]{6,18}", path.name))
    return sorted(saves, key=lambda path: int(path.name))
