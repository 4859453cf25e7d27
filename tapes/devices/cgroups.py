"""The CPU and memory limits that Linux control groups put on this process.

Ray reads only the root group, which is right in a container and wrong under Slurm or systemd.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def cpu_limit() -> float:
    """In CPUs; infinite if there is none."""
    limits = [math.inf]
    for group in _groups("cpu"):
        version_1 = (_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        words = (_text(group / "cpu.max") or " ".join(version_1)).split()
        if len(words) == 2 and words[0].isdecimal():  # "max" and "-1" mean no limit
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def memory_limit() -> float:
    """In bytes; infinite if there is none."""
    names = "memory.max", "memory.limit_in_bytes"
    words = (_text(group / name) for group in _groups("memory") for name in names)
    return min(map(int, filter(str.isdecimal, words)), default=math.inf)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all above it, in versions 1 and 2.

    Some may not exist: a container can see its own group as the root.
    """
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
