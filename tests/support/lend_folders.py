#!/usr/bin/env python3
"""lend_folders.py UID FOLDER...  In this mount namespace, show root's files there as that user's.

Nothing changes on disk. It makes idmapped mounts, which `mount` can do only from util-linux 2.39.
"""

import ctypes
import os
import stat
import struct
import subprocess
import sys
from pathlib import Path

OPEN_TREE = 428
MOVE_MOUNT = 429
MOUNT_SETATTR = 442
AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
OPEN_TREE_CLONE = 1
MOVE_MOUNT_F_EMPTY_PATH = 4
MOUNT_ATTR_NOSUID = 2
MOUNT_ATTR_IDMAP = 0x100000


def syscall(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def namespace_that_swaps_root_with(user: str) -> int:
    argv = ["unshare", "--user", "sh", "-c", "echo && cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {user} 1\n{user} 0 1\n")
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


def with_way_in(folder: str) -> str:
    """Return the outermost folder above this one that only its owner may enter, or else itself."""
    for parent in reversed(Path(folder).parents):
        status = parent.stat()
        if status.st_uid == 0 and not status.st_mode & stat.S_IXOTH:
            return str(parent)
    return folder


def main(user: str, *folders: str) -> None:
    namespace = namespace_that_swaps_root_with(user)
    attributes = struct.pack("4Q", MOUNT_ATTR_IDMAP | MOUNT_ATTR_NOSUID, 0, 0, namespace)
    for folder in map(with_way_in, folders):
        # It is inside one that has been lent.
        if os.stat(folder).st_uid == int(user):
            continue
        try:
            tree = syscall(OPEN_TREE, AT_FDCWD, os.fsencode(folder), OPEN_TREE_CLONE)
            syscall(MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH, attributes, len(attributes))
            syscall(MOVE_MOUNT, tree, b"", AT_FDCWD, os.fsencode(folder), MOVE_MOUNT_F_EMPTY_PATH)
        except OSError as error:
            sys.exit(f"Cannot make an idmapped mount of {folder}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
