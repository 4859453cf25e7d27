import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.artist import getp
from matplotlib.figure import Figure

from parameter_server import Async, Sync
from tests.workers.experiments.commands import tapefleet
from tests.workers.jobs import small_job
from workers import load, simulate, sweep, train
from workers.experiments.report import plots, summary
from workers.experiments.report.groups import Group, RunRecord, group_seeds, read_runs
from workers.experiments.report.targets import default_target, parse_target

NAME = "<img src=x onerror=alert(1)> $\\oops{$ & 精度"
LOOK = """<iframe src="report.html" width="1200" height="900"></iframe>
<iframe src="report.html" width="360" height="700"></iframe><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const texts = query => all(query).map(each => each.textContent);
  document.body.textContent = JSON.stringify({
    headings: texts("h2"), legend: texts("#legend .key span"), labels: texts("svg text"),
    runs: texts("#runs td:first-child"), recoveries: texts("#recoveries td"),
    times: texts("#time td:nth-child(2)"),
    figures: all("figure svg").map(each => each.getBBox().width * each.clientHeight),
    bars: all(".bar").map(each => each.firstChild.offsetWidth),
    foreign: all("script, img, link, iframe, [src], [onerror]").length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    overflow: Math.max(...[frames[0], frames[1]]
      .flatMap(frame => [...frame.document.querySelectorAll("html, .wide")])
      .map(each => each.scrollWidth - each.clientWidth)),
  });
};</script>"""


def job(**changes):
    return small_job(metrics=lambda model, batch: {NAME: 0.5}, micro_batches=3, **changes)


def record(rows, **settings):
    costs = {"samples": 10, "seconds": 0, "bytes_pushed": 0}
    history = [{"step": step} | costs | row for step, row in enumerate(rows, 1)]
    return RunRecord("", settings, {"step": 0}, history)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    grid = {"mode": [Sync(), Async(2)], "seed": [0, 1]}
    return folder, sweep(
        job(), grid, run_dir=folder, simulate=True, workers=3, worker_failures=0.05
    )


def test_a_sweep_writes_a_page_that_refers_to_nothing_else(swept):
    page = (swept[0] / "report.html").read_text("utf-8")
    assert page.count("<figure") >= 10 and "simulated seconds" in page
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
        *("Results", "Setup", "Training loss", "Validation loss", f"Validation {NAME}", "Updates"),
        *("Where a step's time went", "Recoveries", "Runs"),
    ]
    assert len(seen["runs"]) == 5 and seen["runs"][-1].endswith(NAME)
    assert [each.endswith("(simulated)") for each in seen["legend"]] == [1, 1, 0]
    assert ["simulated" in each for each in seen["times"]] == [1, 1, 0]
    assert {"rows", "seconds, real or simulated", "bytes pushed"} <= set(seen["labels"])
    assert any(each.endswith("died") for each in seen["recoveries"])
    assert len(seen["figures"]) >= 10 and min(seen["figures"]) > 40_000
    assert min(seen["bars"][:2]) > 0
    assert seen["foreign"] == seen["fetched"] == seen["overflow"] == 0


def test_seeds_make_a_band_around_their_mean(swept):
    groups = group_seeds(read_runs([swept[0]]))
    assert [group.label for group in groups] == ["mode=Async(max_staleness=2)", "mode=Sync()"]
    histories = [load(row["run_dir"]).history[2::3] for row in swept[1][:2]]
    losses = np.array([[row["validation"]["loss"] for row in rows] for rows in histories])
    curve = groups[1].curve("validation/loss", "samples")
    np.testing.assert_allclose(curve, [[100, 200, 300, 400], losses.mean(0), *np.sort(losses, 0)])
    seconds = np.mean([[row["seconds"] for row in rows] for rows in histories], axis=0)
    np.testing.assert_allclose(groups[1].curve("validation/loss", "seconds").x, seconds)
    assert groups[0].staleness_counts().total() == 2 * 12 * 3


def test_a_curve_outlives_a_shorter_seed_and_passes_over_nans():
    losses = [4, np.nan, 2], [2, np.nan]
    runs = [record([{"loss": loss} for loss in each]) for each in losses]
    np.testing.assert_array_equal(
        Group(runs, "").curve("train/loss", "samples"), [[10, 30], [3, 2], [2, 2], [4, 2]]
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
        return [group.label for group in groups]

    assert labels("a", "b") == ["batch_size=10", "batch_size=20"]
    assert labels("b", "c") == ["b", "c"]
    for seed in 10, 11:
        simulate(job(steps=1, seed=seed), workers=1, run_dir=tmp_path / f"base-seed{seed}")
    assert labels("base-seed10", "base-seed11") == ["base"]


def test_a_run_that_failed_at_once_is_reported_and_a_stranger_refused(tmp_path):
    broken = job(steps=2)
    broken.train["x"][:] = np.nan
    with pytest.raises(FloatingPointError):
        simulate(replace(broken, validation=None), workers=1, run_dir=tmp_path / "run")
    assert tapefleet("report", tmp_path / "run").exit_code == 0
    assert "failed: FloatingPointError" in Path("report.html").read_text("utf-8")
    assert "not a run directory" in str(tapefleet("report", tmp_path / "nothing").exception)


def cells(page, section):
    """The text of a section's cells, by column."""
    found, inside = {}, re.search(f'<section id="{section}">.*?</section>', page, re.DOTALL)[0]
    for name, cell in re.findall(r'<td data-label="(.*?)">(.*?)</td>', inside, re.DOTALL):
        text = " ".join(html.unescape(re.sub("<.*?>", "", cell, flags=re.DOTALL)).split())
        found.setdefault(html.unescape(name), []).append(text)
    return found


def test_the_page_opens_with_the_mean_and_spread_and_the_setup(swept):
    page = (swept[0] / "report.html").read_text("utf-8")
    results, setup = cells(page, "results"), cells(page, "setup")
    losses = [row["loss"] for row in swept[1][:2]]
    assert results["Setting"] == ["mode=Sync()", "mode=Async(max_staleness=2)"]
    assert results["Validation loss"][0] == f"{np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f}"
    assert all(re.fullmatch(r"\S+ ± \S+ simulated m?s", x) for x in results["Time to target"])
    shared = [setup[name] for name in ("Optimizer", "Learning rate", "Batch", "Workers")]
    assert shared == [["Adam(lr=0.01)"], ["0.01"], ["48"], ["3"]] and len(setup["Mode"]) == 2
    assert cells(page, "runs")["Run"][1].startswith("mode=Sync(), seed 1")


def test_many_metrics_do_not_push_the_target_off_the_screen():
    scores = {"loss": 1.0} | {f"m{place}": 0.5 for place in range(10)} | {"auc": 0.9}
    run = record([{"epoch": 1, "loss": 1.0, "validation": scores}])
    group = Group([run], "only")
    *tables, _ = summary.results({group: "only"}, parse_target("auc>=0.5", [group]), True)
    heads = [re.findall("<th>(.*?)</th>", each) for each in tables]
    assert {"Validation auc", "Time to target"} < set(heads[0]) and max(map(len, heads)) == 8
    assert sum(name.startswith("Validation") for head in heads for name in head) == len(scores)


def test_a_target_costs_what_came_before_its_first_validation(swept):
    groups = group_seeds(read_runs([swept[0]]))
    run, sixth = groups[0].runs[0], groups[0].runs[0].history[5]
    target = parse_target(f"loss={sixth['validation']['loss']}", groups)
    assert target.cost(run, "seconds") == pytest.approx(sixth["seconds"])
    assert target.cost(run, "bytes_pushed") == sum(row["bytes_pushed"] for row in run.history[:6])
    assert np.isnan(parse_target("loss<=0", groups).cost(run, "seconds"))
    assert parse_target(f"{NAME}>=0.5", groups).cost(run, "samples") == 100
    assert parse_target("train_loss=9", groups).cost(run, "samples") == 348
    worst = max(row["loss"] for row in swept[1])
    assert default_target(groups) == ("loss", "min", pytest.approx(worst + 0.005, abs=0.005))


@pytest.mark.parametrize(
    ("target", "message"),
    [("loss", "a number"), ("loss=nan", "a number"), ("auc=1", "runs have"), (f"{NAME}=1", "way")],
)
def test_a_bad_target_is_refused(swept, target, message):
    assert message in str(tapefleet("report", swept[0], "--target", target).exception)
    assert not Path("report.html").exists()


def test_a_spread_says_how_many_seeds_it_is_of():
    assert summary.spread([1e6, None, 3e6], summary.BYTES) == "2.00\xa0±\xa01.41 MB (2 of 3)"
    assert summary.spread([np.nan], absent="not reached") == "not reached"
    assert [summary.spread([x]) for x in (0, -0.5, 1e-9)] == ["0.000", "-0.5000", "1.00e-09"]


@pytest.mark.parametrize(
    ("optimizer", "rates", "expected"),
    [
        ("Adam()", [], "0.001"),
        ("groups({'a': SGD(lr=0.5), '*': chain(Mine(lr=2))})", [], "0.5, 2"),
        ("SGD(lr=Cosine(lr=1))", [], "Cosine(lr=1)"),
        ("Mine(<odd>)", [], ""),
        ("Mine()", [0.1, 0.3, 0.2, 0.0], "0.1 → 0.3 → 0"),
        ("Mine()", [{"a": 1.0, "*": 2.0}] * 2, "a: 1, *: 2"),
    ],
)
def test_the_rate_comes_from_the_history_or_the_optimizer(optimizer, rates, expected):
    run = record([{"lr": rate} for rate in rates], job={"optimizer": optimizer})
    assert summary._rates(run) == expected


def test_equal_lines_differ_in_colour_dashes_and_markers():
    run, axes = record([{"loss": 1}] * 30), Figure().subplots()
    plots.draw_curves(axes, [Group([run], name) for name in "abcd"], "train/loss", "samples")
    for name in "color", "marker", "markevery":
        assert len({getp(line, name) for line in axes.lines}) == 4
    assert len({plots.line_style(place)["linestyle"] for place in range(4)}) == 4


@pytest.mark.filterwarnings("ignore:Glyph")
def test_figures_are_saved_with_a_users_text_as_text_and_not_as_a_path(tmp_path):
    run = tmp_path / "_$a^$ <b>"
    simulate(job(steps=2, validation=None), workers=1, run_dir=run)
    more = {"terms": {NAME: 1, "../../up": None, "/UP\0": 2}, "lr": {"*": 0.1}, "grad_norm": 3}
    rows = [json.dumps(row | more) + "\n" for row in load(run).history]
    (run / "history.jsonl").write_text("".join(rows))
    assert tapefleet("report", run, "--figures", "figures").exit_code == 0
    stems = [
        *(f"training-loss-by-{cost}" for cost in ("rows", "seconds", "bytes")),
        *("term-img-src-x-onerror-alert-1-oops-by-rows", "term-up-by-rows", "term-up-by-rows-2"),
        *("learning-rate-of-by-rows", "gradient-norm-by-rows"),
    ]
    assert sorted(os.listdir()) == ["figures", "report.html"]
    assert set(os.listdir("figures")) == {stem + end for stem in stems for end in (".svg", ".pdf")}
    for stem, label in (stems[3], NAME), (stems[5], "/UP"):
        text = " ".join(
            " ".join(ElementTree.parse(f"figures/{stem}.svg").getroot().itertext()).split()
        )
        assert label in text and run.name in text
    pdf = Path(f"figures/{stems[0]}.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert f"<figcaption>Term {html.escape(NAME)}<" in Path("report.html").read_text("utf-8")


def test_a_figure_replaces_no_file_of_a_run(tmp_path):
    simulate(job(steps=1), workers=1, run_dir=(run := tmp_path / "run"))
    Path("training-loss-by-rows.pdf").symlink_to(run / "weights.safetensors")
    assert "is a part of the run" in str(tapefleet("report", run, "--figures", ".").exception)
    assert "is a file" in str(tapefleet("report", run, "--figures", run / "run.json").exception)


def test_runs_of_earlier_releases_are_reported(tmp_path):
    for name in "version_1", "version_2":
        shutil.copytree(Path(__file__).parents[2] / "fixtures" / name, tmp_path / name)
    assert tapefleet("report", tmp_path).exit_code == 0
    page = Path("report.html").read_text("utf-8")
    assert cells(page, "results")["Validation loss"] == ["0.6879", "—"]
    assert cells(page, "setup")["Learning rate"] == ["0.05"]
