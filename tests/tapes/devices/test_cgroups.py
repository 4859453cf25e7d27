"""Limits as Docker, Kubernetes and Slurm lay them out."""

import math

import pytest

from tapes.devices import cgroups
from workers.backends import placement
from workers.data.formats import limits

GIB = 1 << 30
UNLIMITED = "9223372036854771712"


@pytest.mark.parametrize(
    ("groups", "files", "cpus", "memory"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": GIB}, 1.5, GIB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/memory.max": GIB,
                "slurm/memory.max": 8 * GIB,
                "slurm/job_7/step_0/cpu.max": "100000 100000",
                "other/memory.max": 1,
            },
            1,
            GIB,
        ),
        (
            "4:memory:/slurm/job_7\n2:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/x\n0::/",
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                "memory/slurm/job_7/memory.limit_in_bytes": GIB,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/slurm/cpu.cfs_quota_us": 50000,
                "cpu/slurm/cpu.cfs_period_us": 100000,
            },
            0.5,
            GIB,
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GIB}, math.inf, GIB),
        (None, {}, math.inf, math.inf),
    ],
)
def test_the_least_limit_above_this_process_counts(
    tmp_path, monkeypatch, groups, files, cpus, memory
):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    assert (cgroups.cpu_limit(), cgroups.memory_limit()) == (cpus, memory)
    assert placement.available_memory() <= memory
    assert limits.memory_limit() <= memory / 2
    assert placement.available_cpus() == 1 or cpus == math.inf
