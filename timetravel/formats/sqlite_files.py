"""Opening another user's SQLite file without locking that user out of it.

Whoever first opens a database in WAL mode makes its `-wal` and `-shm` files, even to read, and a
reader never removes them. An application that may not write to those can no longer save.
"""

import fcntl
import os
import pwd
import stat
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The first byte and the length of the range that SQLite's readers lock.
_SHARED_RANGE = 2**30 + 2, 510
# In a database's header, 2 at this offset stands for WAL mode.
_READ_VERSION_AT = 19
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

# Idle descriptors, by device and inode. They are kept, since closing one would drop every lock
# that SQLite holds on that file for another connection of this process.
_idle: dict[tuple[int, int], list[int]] = defaultdict(list)
os.register_at_fork(after_in_child=_idle.clear)


def is_ours_alone(path: Path) -> bool:
    """Whether only this user can write to the database, and can make its side files."""
    status = path.stat()
    return (
        status.st_uid == os.geteuid()
        and status.st_mode & _WRITABLE == stat.S_IWUSR
        and os.access(path.parent, os.W_OK)
    )


def side_files_suit_owner(path: Path) -> bool:
    """Whether the database's owner could write to side files that this process makes.

    They get the database's permissions, and from root its owner too.
    """
    file, folder = path.stat(), path.parent.stat()
    if os.geteuid() in (0, file.st_uid):
        return bool(file.st_mode & stat.S_IWUSR)
    if file.st_mode & _WRITABLE == _WRITABLE:
        return True
    inherits = folder.st_mode & stat.S_ISGID or sys.platform == "darwin"
    group = folder.st_gid if inherits else os.getegid()
    if not file.st_mode & stat.S_IWGRP:
        return False
    try:
        owner = pwd.getpwuid(file.st_uid)
    except KeyError:  # a user of another container
        return group == file.st_gid
    return group in os.getgrouplist(owner.pw_name, owner.pw_gid)


@contextmanager
def side_files_kept(path: Path, timeout: float) -> Iterator[bool]:
    """Hold a reader's lock, under which no application removes the side files as it closes.

    It gives whether the database is in WAL mode. One that is not has none, and is not locked.
    """
    with _descriptor(path) as descriptor:
        if os.pread(descriptor, 1, _READ_VERSION_AT) != b"\x02":
            yield False
            return
        deadline = time.monotonic() + timeout
        while not _set_lock(descriptor, held=True):
            if time.monotonic() > deadline:
                raise TimeoutError("database is locked")
            time.sleep(0.005)
        try:
            yield True
        finally:
            _set_lock(descriptor, held=False)


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    try:
        descriptor = _idle[_inode(path.stat())].pop()
    except IndexError:
        _close_deleted()
        descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        _idle[_inode(os.fstat(descriptor))].append(descriptor)


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _close_deleted() -> None:
    """Close the files that are gone, or a replaced store would keep its room on the disk."""
    for descriptors in list(_idle.values()):
        with suppress(IndexError):
            descriptor = descriptors.pop()
            if os.fstat(descriptor).st_nlink:
                descriptors.append(descriptor)
            else:
                os.close(descriptor)


def _set_lock(descriptor: int, *, held: bool) -> bool:
    """Take the lock, and say whether that worked. A writer has the whole file as it closes."""
    start, length = _SHARED_RANGE
    try:
        if sys.platform == "linux":
            # This kind belongs to the descriptor, so SQLite's own unlocking leaves it alone.
            kind = fcntl.F_RDLCK if held else fcntl.F_UNLCK
            request = struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        else:
            operation = fcntl.LOCK_SH | fcntl.LOCK_NB if held else fcntl.LOCK_UN
            fcntl.lockf(descriptor, operation, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True
