import html
import json
import os
import re
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parameter_server import Async, Sync
from tests.workers.experiments.commands import tapefleet
from tests.workers.jobs import small_job
from workers import load, simulate, sweep, train
from workers.experiments.report.groups import Group, RunRecord, group_seeds, read_runs

NAME = "<img src=x onerror=alert(1)> $\\oops{$ & 精度"
LOOK = """<iframe src="report.html" width="1200" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const texts = query => all(query).map(each => each.textContent);
  document.body.textContent = JSON.stringify({
    headings: texts("h2"), legend: texts("#legend li"), labels: texts("svg text"),
    runs: texts("#runs td:first-child"), recoveries: texts("#recoveries td"),
    times: texts("#time td:nth-child(2)"),
    figures: all("svg").map(each => each.getBBox().width * each.clientHeight),
    bars: all(".bar").map(each => each.firstChild.offsetWidth),
    foreign: all("script, img, link, iframe, [src], [onerror]").length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};</script>"""


def job(**changes):
    return small_job(metrics=lambda model, batch: {NAME: 0.5}, micro_batches=3, **changes)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    grid = {"mode": [Sync(), Async(2)], "seed": [0, 1]}
    return folder, sweep(
        job(), grid, run_dir=folder, simulate=True, workers=3, worker_failures=0.05
    )


def test_a_sweep_writes_a_page_that_refers_to_nothing_else(swept):
    page = (swept[0] / "report.html").read_text("utf-8")
    assert page.count("<svg") == 4 and "simulated seconds" in page
    assert not re.search(r"https?:|href=\"[^#]|url\([^#]", page)
    assert NAME not in page and html.escape(NAME) in page
    assert page.count("<th>Run</th>") == 2


def test_a_page_is_written_through_a_link_but_not_into_a_run(tmp_path):
    simulate(job(steps=1), workers=1, run_dir=(run := tmp_path / "run"))
    (page := tmp_path / "old.html").write_text("old")
    (link := tmp_path / "link.html").symlink_to(page)
    assert tapefleet("report", run, "--output", link).exit_code == 0
    assert link.is_symlink() and "Tapefleet report" in page.read_text("utf-8")
    (link := tmp_path / "bad.html").symlink_to(run / "run.json")
    assert "is a part of the run" in str(tapefleet("report", run, "--output", link).exception)
    assert load(run).steps == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(swept, tmp_path):
    train(job(), workers=0, run_dir=tmp_path / NAME, progress=False)
    assert tapefleet("report", swept[0], tmp_path / NAME).exit_code == 0
    Path("look.html").write_text(LOOK)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--allow-file-access-from-files"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = ["chromium", *flags, "--dump-dom", Path("look.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert seen["headings"] == [
        *("Training loss", "Validation loss", f"Validation {NAME}", "Staleness"),
        *("Where a step's time went", "Recoveries", "Runs"),
    ]
    assert len(seen["runs"]) == 5 and seen["runs"][-1].endswith(NAME)
    assert [each.endswith("(simulated) · 2 seeds") for each in seen["legend"]] == [1, 1, 0]
    assert ["simulated" in each for each in seen["times"]] == [1, 1, 0]
    assert {"rows", "seconds (simulated where dashed)", "bytes pushed"} <= set(seen["labels"])
    assert any(each.endswith("died") for each in seen["recoveries"])
    assert len(seen["figures"]) == 4 and min(seen["figures"]) > 100_000
    assert min(seen["bars"][:2]) > 0
    assert seen["foreign"] == seen["fetched"] == seen["overflow"] == 0


def test_seeds_make_a_band_around_their_mean(swept):
    groups = group_seeds(read_runs([swept[0]]))
    assert [group.label for group in groups] == [
        "mode=Async(max_staleness=2) (simulated)",
        "mode=Sync() (simulated)",
    ]
    histories = [load(row["run_dir"]).history[2::3] for row in swept[1][:2]]
    losses = np.array([[row["validation"]["loss"] for row in rows] for rows in histories])
    curve = groups[1].curve("loss", "samples")
    np.testing.assert_allclose(curve, [[100, 200, 300, 400], losses.mean(0), *np.sort(losses, 0)])
    seconds = np.mean([[row["seconds"] for row in rows] for rows in histories], axis=0)
    np.testing.assert_allclose(groups[1].curve("loss", "seconds").x, seconds)
    assert groups[0].staleness_counts().total() == 2 * 12 * 3


def test_a_curve_outlives_a_shorter_seed_and_passes_over_nans():
    losses = [4, np.nan, 2], [2, np.nan]
    rows = [[{"step": n, "loss": x, "samples": 10} for n, x in enumerate(xs, 1)] for xs in losses]
    runs = [RunRecord("", {}, {"step": 0}, history) for history in rows]
    np.testing.assert_array_equal(
        Group(runs, "").curve(None, "samples"), [[10, 30], [3, 2], [2, 2], [4, 2]]
    )


def test_a_steps_time_is_split_as_the_conditions_say(tmp_path):
    conditions = {"jitter": 0, "slot_seconds": 1, "stragglers": {0: 1.6}, "latency": 0.05}
    simulate(job(validation=None, steps=30), workers=3, run_dir=tmp_path, **conditions)
    (group,) = group_seeds(read_runs([tmp_path]))
    assert group.step_seconds() == pytest.approx((1.2, 0.4, 0.1), abs=0.01)


def test_runs_are_named_by_what_differs_and_a_repeat_is_no_seed(tmp_path):
    for name, size in ("a", 10), ("b", 20), ("c", 20):
        simulate(job(steps=1, batch_size=size), workers=1, run_dir=tmp_path / name)

    def labels(*names):
        groups = group_seeds(read_runs(tmp_path / name for name in names))
        return [group.label.removesuffix(" (simulated)") for group in groups]

    assert labels("a", "b") == ["batch_size=10", "batch_size=20"]
    assert labels("b", "c") == ["b", "c"]


def test_a_run_that_failed_at_once_is_reported_and_a_stranger_refused(tmp_path):
    broken = job(steps=2)
    broken.train["x"][:] = np.nan
    with pytest.raises(FloatingPointError):
        simulate(replace(broken, validation=None), workers=1, run_dir=tmp_path / "run")
    assert tapefleet("report", tmp_path / "run").exit_code == 0
    assert "failed: FloatingPointError" in Path("report.html").read_text("utf-8")
    assert "not a run directory" in str(tapefleet("report", tmp_path / "nothing").exception)


def test_event_files_hold_the_history_once(swept, tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    from workers.experiments.report.tensorboard import write_events

    run = Path(swept[1][0]["run_dir"])
    for _ in range(2):
        write_events([run], tmp_path)
    (file,) = (tmp_path / run.name).iterdir()
    data, scalars = file.read_bytes(), {}
    while data:  # a length and its checksum, an event and its checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = events.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    losses = {row["step"]: row["loss"] for row in load(run).history}
    assert scalars["train/loss"] == pytest.approx(losses)
    assert list(scalars["validation/loss"]) == [3, 6, 9, 12]
    assert "simulated_time/seconds" in scalars
