"""The torchrun process of this node, and what its workers keep from one restart to the next.

torchrun's store is new after many a change of nodes, and its count of restarts leaves such changes
out. Only the agent lasts, so the job is recorded in a private file that is named after it.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

import msgspec

from fleetps.errors import ConfigurationError
from fleetps.launch.launchers import TORCHRUN_MARK
from fleetps.launch.rendezvous import name_machine
from fleetps.util import env


class JobRecord(msgspec.Struct, frozen=True):
    id: str  # It names one set of tables, and is the same through every restart that keeps them.
    secret: str = ""  # It is made for the job's own servers. The user's secret is never here.
    server_count: int = 0
    loss: str = ""  # What became of the tables before these.
    replicas: int = 1


class NodeRecord(msgspec.Struct, frozen=True):
    job: JobRecord
    endpoints: list[str]  # Those of the job's own servers.
    has_tables: bool


class Agent:
    def __init__(self) -> None:
        self.pid = _find_pid()
        self.restarts = env.number("TORCHELASTIC_RESTART_COUNT", 0, sys.maxsize, default=0)
        names = TORCHRUN_MARK, "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"
        self.attempt = ":".join(map(env.text, names))
        # torchrun tells its workers none of its flags.
        self._flags = Path(f"/proc/{self.pid}/cmdline").read_bytes().decode(errors="replace")
        self.may_grow = len(set(self._flag("nnodes").split(":"))) > 1
        is_static = self._flag("rdzv_backend") in ("", "static")
        self.restarts_alone = is_static and "\0--standalone\0" not in self._flags
        # One process may launch several jobs in turn, and each has a folder for its logs.
        logs = re.sub("/attempt_.*", "", env.text("TORCHELASTIC_ERROR_FILE"))
        self._space = _digest(name_machine(), os.readlink("/proc/self/ns/pid"))
        self.name = _digest(self._space, _identify(self.pid), env.text(TORCHRUN_MARK), logs)
        self._path = _private_folder() / f"{self._space}-{_identify(self.pid)}-{self.name}"

    def read(self) -> NodeRecord | None:
        with contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode(self._path.read_bytes(), type=NodeRecord)
        return None

    def write(self, record: NodeRecord) -> None:
        """It also removes the records of agents that have ended."""
        if (earlier := self.read()) and earlier.job == record.job and earlier.has_tables:
            record = msgspec.structs.replace(record, has_tables=True)
        if record == earlier:
            return
        partial = self._path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(msgspec.json.encode(record))
        partial.replace(self._path)
        for other in self._path.parent.glob(f"{self._space}-*"):
            _, pid, started, _ = other.name.split("-")
            if _identify(int(pid)) != f"{pid}-{started}":
                other.unlink(missing_ok=True)

    def _flag(self, name: str) -> str:
        found = re.search(rf"\0--{name.replace('_', '[-_]')}[=\0]([^\0]*)", self._flags)
        return found[1] if found else env.text(f"PET_{name.upper()}")


def _find_pid() -> int:
    """The nearest ancestor that torchrun did not start: a script may lie between it and us."""
    pid, mark = os.getppid(), f"{TORCHRUN_MARK}={os.environ[TORCHRUN_MARK]}".encode()
    with contextlib.suppress(OSError):  # That process is another user's, or outside this container.
        while mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            pid = int(_status(pid)[1])
    return pid or os.getpid()


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat, from the third on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _identify(pid: int) -> str:
    """The process's id and the time at which it started, since ids are used again."""
    with contextlib.suppress(OSError):
        return f"{pid}-{_status(pid)[19]}"
    return ""


def _digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:16]


def _private_folder() -> Path:
    (folder := Path(tempfile.gettempdir(), f"fleetps-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigurationError(
            f"{folder} is not a folder of this user's alone, so the job cannot keep its record "
            "there. Remove it, or set TMPDIR to another folder."
        )
    return folder
