"""The report: its numbers against the rows they came from, its advice, and the page in a browser."""

import html
import json
import math
import os
import random
import re
import shutil
import subprocess

import plotly.graph_objects as go
import pytest

from hydratron.cli.commands import report
from hydratron.errors import UserError
from hydratron.metrics import jsonl
from hydratron.metrics.summary import time_keys
from hydratron.metrics.timers import Interval
from hydratron.report import advice
from hydratron.report.history import BLOCKS, read_history
from hydratron.report.page import render
from hydratron.report.runs import read_run, read_runs
from tests import support

HEALTHY = {"data": 0.01, "forward": 0.3, "backward": 0.6, "grad_sync": 0.02, "optimizer": 0.05}
MARKUP = "<img src=x onerror=document.title='ran'><b>&amp;<br>"
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr"
)


def write_run(folder, ranks=({}, {}), configs=({},), steps=20):
    """`ranks` holds each rank's departures from a healthy step."""
    folder.mkdir(parents=True)
    starts = [{"step": 10 * number, "config": config} for number, config in enumerate(configs)]
    (folder / "run.json").write_text(json.dumps({"starts": starts}))
    phases = [HEALTHY | changes for changes in ranks]
    times = time_keys([Interval(sum(each.values()), each, {}, []) for each in phases], 1)
    for step in range(1, steps + 1):
        losses = {"train/loss": 5 / step, "val/loss": 6 / step, "perf/elapsed": step * times["time/step"]}
        jsonl.append(folder / "metrics.jsonl", {"step": step, **losses, **times})
    return folder


def figures(page):
    found = re.findall(r"<figcaption>(.*?)</figcaption>.*?application/json\">(.*?)</script>", page, re.S)
    return {html.unescape(title): json.loads(figure) for title, figure in found}


def body(page):
    return page[: page.index("<script>")]


def test_a_real_sweep(tmp_path, small):
    jobs = {"slow": ["optim.lr=1e-4", "timers=minimal"], "piped": ["optim.lr=1e-2", "distributed.pp=2"]}
    jobs["judged"] = ["trainer.steps=0"]
    rows = {
        name: support.train(tmp_path / name, *small, "distributed.nproc=2", *job)
        for name, job in jobs.items()
    }
    status, output = support.hydratron("report", tmp_path)
    assert status == 0, output
    page = (tmp_path / "report.html").read_text()

    drawn = figures(page)
    for figure in drawn.values():
        go.Figure(figure)  # raises on anything that plotly does not know
    lines = drawn["Training loss by tokens"]["data"]
    assert {line["name"] for line in lines} == {"slow", "piped"}
    for line in lines:
        assert line["x"] == [row["train/tokens"] for row in rows[line["name"]]]
        assert line["y"] == pytest.approx([row["train/loss"] for row in rows[line["name"]]], rel=1e-5)
    assert drawn["Final validation loss"]["data"][0]["x"] == sorted(
        run[-1]["val/loss"] for run in rows.values()
    )
    own_part = next(
        part for part in page.split("<details")[1:] if "<b>piped</b>" in part.split("</summary>")[0]
    )
    stack = figures(own_part)["Seconds per step, by phase"]["data"]
    heights = map(sum, zip(*(line["y"] for line in stack), strict=True))
    assert list(heights) == pytest.approx([row["time/step"] for row in rows["piped"]], rel=1e-4)
    differing = set(re.findall(r"<th>(\w+\.\w+|run_dir)</th>", body(page)))
    assert differing == {"optim.lr", "timers.level", "distributed.pp", "trainer.steps"}
    assert "timers=phases" in page and "only evaluated" in page and "Not logged: Model FLOPs" in page


def test_thinning_keeps_spikes_ends_and_totals(tmp_path):
    noise, steps = random.Random(0), range(3, 30_001, 3)
    rows = [{"step": step, "train/loss": 2 + noise.random(), "time/step": noise.random()} for step in steps]
    rows[1234]["train/loss"], rows[7777]["train/loss"], rows[5000]["train/loss"] = 50.0, 0.5, None
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 30003, "train/lo')
    history = read_history(path)
    points = history.curves["step", "train/loss"]
    everything = [(row["step"], row["train/loss"]) for row in rows]
    assert BLOCKS < len(points) <= 2 * BLOCKS + 4 and points == sorted(set(points) & set(everything))
    assert {everything[index] for index in (0, 1234, 7777, -1)} <= set(points)
    assert history.seconds["time/step"] == pytest.approx(3 * math.fsum(row["time/step"] for row in rows))
    assert history.nonfinite == [rows[5000]["step"]]


@pytest.mark.parametrize(
    ("ranks", "cause", "words"),
    [
        ([{"data": 0.5}] * 2, "Data-bound", "data.workers"),
        ([{"data": 0.5}, {"grad_sync": 0.51}], "Data-bound", "hydratron prepare"),
        ([{"pipeline": 0.5}] * 2, "Pipeline bubble", "distributed.vpp"),
        ([{"grad_sync": 0.92}, {"forward": 0.6, "backward": 1.2}], "A slow rank", "Rank 1 "),
        ([{"checkpoint": 0.2}] * 2, "Checkpoint stalls", "checkpoint.every"),
        ([{"eval": 0.98}] * 2, "Evaluation", "50%"),
        ([{"grad_sync": 0.5}] * 2, "Gradient sync", "distributed.overlap=true"),
    ],
)
def test_the_one_cause_is_named(tmp_path, ranks, cause, words):
    (finding,) = advice.findings(read_run(write_run(tmp_path / "run", ranks), "run"))
    assert finding.cause == cause and words in finding.advice


def test_a_healthy_run_gets_no_advice_and_shows_what_changed(tmp_path):
    run = read_run(write_run(tmp_path / "run", configs=[{"optim": {"lr": lr}} for lr in (1, 2)]), "run")
    assert advice.findings(run) == [] and "backward 61%, forward 31%" in advice.summary(run)
    assert run.changes == ["after step 10, optim.lr: 1 -> 2"]


def test_a_diverged_run_is_ranked_last(tmp_path):
    diverged, sound = write_run(tmp_path / "diverged"), write_run(tmp_path / "sound", steps=5)
    jsonl.append(diverged / "metrics.jsonl", {"step": 21, "train/loss": math.nan, "val/loss": math.inf})
    runs = read_runs([diverged, sound])
    assert [run.name for run in runs] == ["sound", "diverged"]
    assert "not finite, first at step 21" in render(runs)


def test_a_run_without_rows_is_listed(tmp_path):
    write_run(tmp_path / "failed", steps=0)
    report.run([tmp_path], None)
    assert "has not logged a step" in (tmp_path / "report.html").read_text()


def test_refusals(tmp_path):
    run, notes = write_run(tmp_path / "run"), tmp_path / "notes.html"
    notes.write_text("mine")
    (tmp_path / "empty").mkdir()
    for folder, output, message in [
        (tmp_path / "absent", None, "is not a folder"),
        (tmp_path / "empty", None, "metrics.jsonl"),
        (run, notes, "is not a report"),
        (run, tmp_path / "absent" / "page.html", "cannot be written"),
    ]:
        with pytest.raises(UserError, match=message):
            report.run([folder], output)
    assert notes.read_text() == "mine"
    for _ in range(2):  # a report may replace a report
        report.run([run], None)
    with (run / "metrics.jsonl").open("a") as file:
        file.write("oops\n")
    with pytest.raises(UserError, match="line 21 of"):
        report.run([run], None)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_it_and_names_stay_text(tmp_path):
    value = f"</script>{MARKUP}"
    write_run(tmp_path / "sweep" / MARKUP, configs=[{MARKUP: "first"}, {MARKUP: value}])
    write_run(tmp_path / "sweep" / "plain", configs=[{MARKUP: "other"}], steps=10)
    report.run([tmp_path / "sweep"], page := tmp_path / "page.html")
    flags = [*BROWSER_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    browser = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    dom = re.sub(r"<script.*?</script>|data-unformatted=\"[^\"]*\"", "", browser.stdout, flags=re.S)

    # An error in a script, or a request that the page's policy stopped, would be on the console.
    assert "CONSOLE" not in browser.stderr
    assert dom.count("chart js-plotly-plot") == dom.count("<figure>") - 2  # the closed run's two wait
    assert "<title>Hydratron report</title>" in dom and "<img" not in dom
    assert f"<td>{html.escape(value, quote=False)}</td>" in dom
    labels = [html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", dom)]
    assert MARKUP in labels
