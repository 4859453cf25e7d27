"""A script that owns a private Ray's folder and process group, and ends both if the driver dies.

    python -I -S janitor.py PARENT_FOLDER DRIVER_PID

It leads the group, makes the folder and prints its path, all before Ray starts, so there is no
moment at which a killed driver leaves something behind.

It also wakes Ray's daemons, whose ids it reads, should they be stopped. A thread of the driver
could not: Ray waits for them in places with Python's lock held.
"""

import os
import select
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress

_ROUND_SECONDS = 1.0


def main(parent: str, driver: int) -> None:
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    folder, group = tempfile.mkdtemp(prefix="tf-", dir=parent), os.getpid()
    with suppress(OSError):  # the driver is gone already
        os.write(1, os.fsencode(folder) + b"\n")
    # The end of input alone would not do: a child that the driver forked keeps the pipe open.
    daemons = b""
    while os.getppid() == driver:
        if select.select([0], [], [], _ROUND_SECONDS)[0]:
            if not (more := os.read(0, 4096)):
                break
            daemons += more
        for pid in map(int, daemons.split()):
            with suppress(OSError):
                if os.getpgid(pid) == group:
                    os.kill(pid, signal.SIGCONT)  # which does nothing to one that runs
    if os.fork():
        signal.pause()  # until the child kills the group; its id cannot be reused meanwhile
    os.setpgid(0, 0)
    os.killpg(group, signal.SIGKILL)
    for _ in range(20):  # a dying process may yet write a file
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.02)
        if not os.path.exists(folder):
            break


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
