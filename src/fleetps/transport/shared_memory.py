"""Blocks of memory that a worker shares with a server on its machine, in place of array frames.

A block is a sealed memfd of the worker's. It holds one request's arrays, and after them the
reply's. The message itself still goes through ZeroMQ, with a tag before its header. A tag with no
message is an offer, which the server echoes if it can open that block: only a process of the same
user can, on the same machine, and only one that was told the block's random name.
"""

import ctypes
import errno
import fcntl
import os
import struct

from fleetps import _native
from fleetps.protocol.specs import Bytes
from fleetps.transport.codec import Frame
from fleetps.util import env

_MAGIC = b"FPM"
# The magic, the block's address, and how many of its bytes are in use.
_TAG = struct.Struct("<3s24sQ")
_ADDRESS = struct.Struct("<II16s")  # The worker's process, its descriptor, and the name.
# Linux's own numbers. A Python built for an old glibc, as conda's is, has no names for them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2
_LIBC = ctypes.CDLL(None, use_errno=True)


def is_on() -> bool:
    return env.is_on("FLEETPS_SHARED_MEMORY", default=True)


def create(nbytes: int) -> tuple[int, bytes, Bytes]:
    """A new block's descriptor, address and memory. Pages cost nothing until they are touched."""
    name = os.urandom(16)
    fd = _memfd(f"fleetps-{name.hex()}")
    try:
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
        return fd, _ADDRESS.pack(os.getpid(), fd, name), _native.map_shared(fd, nbytes)
    except OSError:
        os.close(fd)
        raise


def attach(address: bytes) -> Bytes | None:
    """The block at that address, if this process can have it."""
    pid, theirs, name = _ADDRESS.unpack(address)
    fds = []
    try:
        fds.append(os.open(f"/proc/{pid}/fd/{theirs}", os.O_PATH))  # That opens nothing yet.
        if not _is_named(path := f"/proc/self/fd/{fds[0]}", name):
            return None
        fds.append(fd := os.open(path, os.O_RDWR))
        # If it could shrink, reading it could kill this process.
        is_sealed = fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK
        return _native.map_shared(fd, os.fstat(fd).st_size) if is_sealed else None
    except OSError:
        return None
    finally:
        for fd in fds:
            os.close(fd)


def is_open(address: bytes) -> bool:
    """Whether the worker that made the block at that address still has it."""
    pid, fd, name = _ADDRESS.unpack(address)
    return _is_named(f"/proc/{pid}/fd/{fd}", name)


def _memfd(name: str) -> int:
    """Stands in for `os.memfd_create`, which a Python built for an old glibc lacks."""
    if not hasattr(_LIBC, "memfd_create"):
        raise OSError(errno.ENOSYS, "the C library has no memfd_create")
    fd: int = _LIBC.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def _is_named(link: str, name: bytes) -> bool:
    try:
        return os.readlink(link) == f"/memfd:fleetps-{name.hex()} (deleted)"
    except OSError:
        return False


def split_tag(frames: list[Frame]) -> tuple[bytes, int] | None:
    """Takes the tag off the header, if it has one. Returns the block's address and used bytes."""
    header = frames[0]
    if header[:3] != _MAGIC or len(header) < _TAG.size:
        return None
    frames[0] = header[_TAG.size :]
    return _TAG.unpack_from(header)[1:]


def tag(address: bytes, used_bytes: int = 0) -> bytes:
    return _TAG.pack(_MAGIC, address, used_bytes)
