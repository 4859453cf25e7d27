"""A script that owns a private Ray's folder and process group, and ends both when the driver ends.

    python -I -S janitor.py PARENT_FOLDER DRIVER_PID

It leads the group, makes the folder and prints its path, all before Ray starts, so there is no
moment at which a killed driver leaves something behind. Its output closes when nothing is left.
"""

import os
import select
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress


def main(parent: str, driver: int) -> None:
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    folder, group = tempfile.mkdtemp(prefix="tf-", dir=parent), os.getpid()
    with suppress(OSError):  # the driver is gone already
        os.write(1, os.fsencode(folder) + b"\n")
    # The end of input alone would not do: a child that the driver forked keeps the pipe open.
    while os.getppid() == driver and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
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
