"""End a process and all that it started, should the harness be killed while it runs."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.runtimes.owner import OWNER_VARIABLE

# Its stdin gives a process group, and then ends only when we die. The mark finds those that
# left the group, and is looked for again since they may have forked meanwhile.
_SCRIPT = """\
read -r group && { read -r _; kill -s KILL -- "-$group"; }
for _ in 1 2 3 4 5 6 7 8 9 10; do
    files=$(grep -lzxF "$1" /proc/[0-9]*/environ)
    [ -n "$files" ] || exit
    for file in $files; do
        folder=${file%/*}
        kill -s KILL "${folder##*/}"
    done
done
"""


@contextmanager
def guarding(mark: str) -> Iterator[Callable[[int], object]]:
    """Watch over the processes with this mark. Give a function that adds their process group."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "harness-guard", f"{OWNER_VARIABLE}={mark}"],
        env={**os.environ, "PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        # Out of reach of a signal to our own group.
        start_new_session=True,
    ) as guard:
        pipe = guard.stdin
        assert pipe
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            guard.kill()
