"""The files for clusters that no test can start. Stand-ins take the place of their commands."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import typer
import yaml
from packaging.version import Version
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.workers.backends.ray.cluster.nodes import eventually, status
from workers.cli import app

FOLDER = Path(__file__).parents[5] / "scripts/cluster"
AWS = "aws-cpu", "aws-spot-gpu"


def load(name):
    *_, last = yaml.safe_load_all((FOLDER / f"{name}.yaml").read_text())
    return last


def write_command(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def train_flags(arguments):
    name, *rest = arguments
    assert name == "train"
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


@pytest.mark.parametrize("name", ["hosts", *AWS])
def test_ray_accepts_the_file_for_ray_up(name):
    config = load(name)
    assert config["auth_mode"] == "token"
    if Version(ray.__version__) < Version("2.61"):
        del config["auth_mode"]
    validate_config(config := prepare_config(config))
    assert "ray-wheels" not in str(config), "Ray's defaults would install a nightly build"
    assert "--autoscaling-config" in config["head_start_ray_commands"][-1]


@pytest.mark.parametrize("name", ["hosts", *AWS])
def test_ray_up_finds_the_environment_without_a_login_file(name, tmp_path):
    tools = tmp_path / "tools"  # the whole PATH, so that no real Ray, uv or curl is found
    tools.mkdir()
    for tool in "cp", "grep":
        (tools / tool).symlink_to(shutil.which(tool))
    write_command(tmp_path / "made/bin/ray", 'echo "$1"')
    write_command(tmp_path / "made/bin/activate", "PATH=~/tapefleet-env/bin:$PATH")
    write_command(tmp_path / ".local/bin/uv", '[ "$1" = pip ] || cp -r ~/made ~/tapefleet-env')
    (tmp_path / ".bashrc").write_text("# The last line has no end.")

    def shell(command):
        bash = shutil.which("bash"), "--norc", "-c", command
        return subprocess.check_output(bash, env={"HOME": tmp_path, "PATH": tools}, text=True)

    config = load(name)
    for command in config["setup_commands"] * 2:
        shell(command)
    for node in "head", "worker":
        assert list(map(shell, config[f"{node}_start_ray_commands"])) == ["stop\n", "start\n"]
    assert shell("source ~/.bashrc; ray status") == "status\n"  # as `ray exec` does
    assert (tmp_path / ".bashrc").read_text().count("activate") == 1


@pytest.mark.parametrize("name", AWS)
def test_every_aws_node_has_a_current_image_and_room_on_its_disk(name):
    for kind in load(name)["available_node_types"].values():
        node = kind["node_config"]
        assert re.fullmatch(r"resolve:ssm:/aws/service/.*ubuntu.*24\.04.*/ami-id", node["ImageId"])
        if "GPU" in kind["resources"]:
            assert "nvidia-driver" in node["ImageId"]
        else:
            assert node["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] >= 100


def test_the_ray_job_gives_flags_that_the_command_has():
    flags = train_flags(shlex.split(load("rayjob")["spec"]["entrypoint"])[1:])
    assert (flags["workers"], flags["resume"]) == ("2:16", True)


def test_kuberay_owns_the_token_and_the_image_has_a_python_that_we_support():
    """The operator cannot ask how a job is doing with a token that only the pods know."""
    cluster = (job := load("rayjob"))["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert "RAY_AUTH" not in json.dumps(job)
    images = re.findall(r"rayproject/ray:\S+", (FOLDER / "rayjob.yaml").read_text())
    assert images == [f"rayproject/ray:{cluster['rayVersion']}-py312"]


@pytest.mark.parametrize(
    "join", [subprocess.list2cmdline, shlex.join], ids=["ray 2.55", "ray 2.61"]
)
def test_submitted_arguments_survive_the_shell_on_the_head(join, tmp_path, monkeypatch):
    for name in "ray", "python":
        write_command(tmp_path / name, 'printf "%s\\n" "$@"')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    arguments = ["my job.py", "--set", "hidden=(64,32)", "--set", "a='b';\"c\"", "--ignore", "*"]
    submitted = subprocess.check_output([FOLDER / "submit.sh", *arguments], text=True).splitlines()
    entrypoint = join(submitted[submitted.index("--") + 1 :])
    received = subprocess.check_output(entrypoint, shell=True, text=True).splitlines()
    assert received == ["-m", "workers", "train", *arguments, "--no-progress"]


SLOW_JOB = """
import time
from dataclasses import replace
from pathlib import Path

from tests.workers.jobs import small_job


def wait(batch, rng):
    time.sleep(0.1 if Path("slow").exists() else 0)
    return batch


def job():
    return replace(small_job(steps=1000), transform=wait)
"""


class Slurm:
    """Runs slurm.sh in `folder`, with no Ray, and with the script `trainer` as `tapefleet`."""

    def __init__(self, folder, trainer):
        self.folder, self._jobs = folder, []
        python = shlex.quote(sys.executable)
        commands = {
            "scontrol": 'if [ "$1" = show ]; then echo one; echo two; else echo "$@" >>asked; fi',
            "squeue": 'grep -sx -e "$2" queue',
            "srun": "exec sleep 600",
            "python": f'case $2 in "import ray"*) ;; *) exec {python} "$@";; esac',
            "tapefleet": f'printf "%s\\n" "$@" >arguments\n{trainer}',
        }
        for name, script in commands.items():
            write_command(folder / "bin" / name, script)

    def start(self, job_id, *arguments, **variables):
        environment = os.environ | {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(FOLDER.parents[1]),
            "SLURM_JOB_ID": str(job_id),
            "SLURM_JOB_NODELIST": "one,two",
            "SLURM_JOB_NUM_NODES": "2",
            "SLURM_CPUS_PER_TASK": "4",
        }
        command = "bash", FOLDER / "slurm.sh", *arguments
        job = subprocess.Popen(
            command, cwd=self.folder, env=environment | variables, start_new_session=True
        )
        self._jobs.append(job)
        return job

    def run(self, job_id, *arguments, **variables):
        """The name of the run directory that the job trained in."""
        self.start(job_id, *arguments, **variables).wait()
        return (self.folder / self.flags()["run_dir"]).resolve().name

    def flags(self):
        return train_flags((self.folder / "arguments").read_text().splitlines())

    def requests(self):
        asked = self.folder / "asked"
        return asked.read_text().splitlines() if asked.exists() else []

    def close(self):
        for job in self._jobs:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
                job.wait()


@pytest.fixture
def slurm_with(tmp_path, request):
    def make(trainer):
        slurm = Slurm(tmp_path, trainer)
        request.addfinalizer(slurm.close)
        return slurm

    (tmp_path / "job.py").write_text(SLOW_JOB)
    return make


def test_slurm_warns_only_the_script_and_keeps_the_log_of_a_requeued_job():
    directives = re.findall(r"^#SBATCH (\S+)", (FOLDER / "slurm.sh").read_text(), re.MULTILINE)
    assert {"--signal=B:USR1@120", "--requeue", "--open-mode=append"} <= set(directives)


@pytest.mark.slow
def test_a_slurm_job_saves_at_its_time_limit_and_continues_when_requeued(slurm_with, tmp_path):
    slurm = slurm_with(
        f'exec {shlex.quote(sys.executable)} -m workers "$@" --address local --workers 0'
    )
    run_dir, arguments = tmp_path / "my run", ("job.py", "--run-dir", "my run")
    (tmp_path / "slow").touch()
    job = slurm.start(7, *arguments)
    eventually((tmp_path / "arguments").exists)
    job.send_signal(signal.SIGUSR1)  # before the first step, for which the script must wait
    assert job.wait() == 128 + signal.SIGTERM
    assert slurm.requests() == ["requeue 7"]
    stopped, history = status(run_dir), (run_dir / "history.jsonl").read_text()
    assert stopped["state"] == "stopped" and 0 < stopped["step"] < 1000

    (tmp_path / "slow").unlink()
    assert slurm.start(7, *arguments).wait() == 0
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("finished", 1000)
    assert (run_dir / "history.jsonl").read_text().startswith(history)  # whose rows have times
    assert slurm.requests() == ["requeue 7"]


def test_a_slurm_job_that_fails_after_its_warning_is_not_requeued(slurm_with):
    slurm = slurm_with("kill -USR1 $PPID; exit 3")
    assert slurm.start(7, "job.py").wait() == 3
    assert slurm.requests() == []


def test_a_slurm_job_ends_when_ray_fails_to_start(slurm_with, tmp_path, capfd):
    slurm = slurm_with("exit 0")
    write_command(tmp_path / "bin/srun", "exit 1")
    write_command(tmp_path / "bin/timeout", "exit 124")
    assert slurm.start(7, "job.py").wait() == 1
    assert "Ray did not come up on 1 node(s) at one:20007" in capfd.readouterr().err
    assert not (tmp_path / "arguments").exists()


def test_the_users_flags_override_those_of_the_slurm_script(slurm_with):
    slurm = slurm_with("exit 0")
    assert slurm.run(1, "job.py") == "slurm-1"
    assert (slurm.flags()["workers"], slurm.flags()["address"]) == ("1:8", "one:20001")
    assert slurm.run(2, "job.py", "--run-dir=mine", "--workers", "3") == "mine"
    assert (slurm.flags()["workers"], slurm.flags()["resume"]) == ("3", True)


@pytest.mark.slow
def test_resubmitting_continues_only_an_unfinished_run_of_the_same_command(slurm_with, tmp_path):
    slurm = slurm_with('exit "${STATUS:-137}"')
    assert [slurm.run(job_id, "job.py") for job_id in (1, 2, 3)] == ["slurm-1"] * 3
    assert slurm.run(4, "job.py", "--set", "lr=1") == "slurm-4"
    assert slurm.run(5, "job.py", SLURM_ARRAY_TASK_ID="1") == "slurm-5"
    assert slurm.run(6, "job.py", STATUS="0") == "slurm-1"
    assert slurm.run(7, "job.py") == "slurm-7"  # as the last one finished
    assert slurm.run(8, "job.py", STATUS="1") == "slurm-7"
    assert slurm.run(9, "job.py") == "slurm-9"  # as the last one could not continue
    (tmp_path / "queue").write_text("--jobs=9\n")
    assert slurm.run(10, "job.py") == "slurm-10"
    (tmp_path / "model.py").write_text("WIDTH = 2")
    assert slurm.run(11, "job.py") == "slurm-11"
    assert slurm.run(10, "job.py") == "slurm-10"  # requeued, so it keeps its run
