import base64
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import fsspec
import numpy as np
import pytest

import truestep as ts
from tests.metrics.logs import open_log, write_steps
from tests.support import Crash, crash_at, make_trainer, tagged
from truestep.metrics.report import write_report
from truestep.metrics.report.charts import Bins
from truestep.metrics.report.history import History

MARKUP = '"><script>alert(1)</script><img src=x onerror=alert(1)>'


class Page(HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        self.tags, self.texts = [], []
        write_report(runs, "report.html")
        self.feed(Path("report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    def find(self, name, style=None):
        return [
            each for tag, each in self.tags if tag == name and style in (None, each.get("class"))
        ]

    def curves(self, label):
        return [json.loads(g["data-points"]) for g in self.find("g") if g["data-label"] == label]


def test_real_runs_side_by_side():
    def fit(run_dir, seed, *callbacks):
        settings = {"log": {"every": 1}, "checkpoint": {"every": 3}, "max_steps": 9, "seed": seed}
        trainer = make_trainer(
            run_dir=run_dir, valid_data=tagged(5), callbacks=callbacks, **settings
        )
        return trainer.fit()

    fit("a", 11)
    with pytest.raises(Crash):
        fit("b", 22, crash_at(6))
    for checkpoint in Path("b/checkpoints").glob("step_*"):
        if checkpoint.name != "step_000003":  # as after a kill, which leaves no time to save
            shutil.rmtree(checkpoint)
    result = fit("b", 22)
    page = Page("a", "b")

    ((steps, losses),) = page.curves("b valid/loss")
    assert steps == [3, 6, 9]
    assert losses[-1] == pytest.approx(result.metrics["valid/loss"], rel=1e-4)
    differing = page.texts[page.texts.index("Settings that differ") :]
    assert differing[1:7] == ["setting", "a", "b", "trainer.seed", "11", "22"]
    assert (page.texts.count("finished"), page.texts.count("1 restart")) == (2, 1)
    assert (len(page.find("circle", "kept")), len(page.find("circle", "removed"))) == (4, 2)
    assert (len(page.find("path", "restart")), len(page.find("path", "redone"))) == (1, 1)


def test_names_and_text_stay_text_and_nothing_is_fetched():
    log = open_log('<i a="">', config={MARKUP: MARKUP})
    picture, table = ts.Image([[0, 255]]), ts.Table([MARKUP], [[MARKUP]])
    log.write(1, {"train/loss": 1.0, MARKUP: 1.0, f"{MARKUP[:10]}/loss": 2.0})
    log.write(2, {f"t{MARKUP}": ts.Text(MARKUP), "table": table, "picture": picture})
    log.event("change", 2, new=MARKUP)
    log.close("finished")
    page = Page('<i a="">')

    assert (len(page.find("script")), page.find("i"), page.find("link")) == (1, [], [])
    assert page.texts.count(MARKUP) == 5
    sources = [each["src"] for _, each in page.tags if "src" in each]
    assert sources == [f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"]


def test_spikes_and_nans_survive_in_a_long_torn_log():
    losses = np.random.default_rng(0).uniform(1, 2, 30_000)
    losses[[12_345, 23_456, 777]] = 90, 0.01, np.nan
    log = open_log()
    for step, loss in enumerate(losses, 1):
        log.write(step, {"train/loss": loss})
    log.close("failed")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 30001, "train/lo')

    series = History("run").series["train/loss"]
    np.testing.assert_equal(series.values, losses)
    bins = Bins.of(series, 200)
    assert (len(bins.steps), bins.highs.max(), bins.lows.min()) == (200, 90, 0.01)
    assert "1 not finite, from step 778" in Page("run").texts
    assert Path("report.html").stat().st_size < 100_000


@pytest.mark.parametrize(
    "values", [[], [0.0], [-3.0, -3.0], [np.nan], [1e-300, 1e300], [-1e308, 1e308], [1, 1 + 1e-15]]
)
@pytest.mark.filterwarnings("error")
def test_awkward_curves_are_drawn(values):
    log = open_log()
    for step, value in enumerate(values):
        log.write(step, {"train/loss": value})
    log.close("finished")
    lines = Page("run").find("polyline")
    assert len(lines) == 2 * bool(values)
    for line in lines:
        assert all(0 <= float(at) <= 1100 for at in line["points"].replace(",", " ").split())


def test_a_run_may_be_a_url():
    log = open_log()
    write_steps(log, [1, 2])
    log.close("finished")
    fsspec.filesystem("memory").put("run", "/reported/run", recursive=True)
    assert Page("memory://reported/run").curves("run") == [[[1, 2], [1.0, 0.5]]]


def test_a_folder_that_is_no_run_is_refused():
    with pytest.raises(ts.UsageError, match="nowhere is not a run's folder"):
        write_report(["nowhere"], "report.html")


def test_a_report_hides_what_an_older_run_recorded_and_expands_no_alias():
    open_log().close("finished")
    line = {"step": 1, "kind": "change", "new": "password=hunter2"}
    Path("run/events.jsonl").write_text(json.dumps(line))
    Path("run/metrics.jsonl").write_text(json.dumps({"step": 1, "a": {"text": line["new"]}}))
    assert {"password=***", "change, new: password=***"} <= set(Page("run").texts)

    Path("run/config.yaml").write_text("a: &a [*a]")
    with pytest.raises(ts.UsageError, match="aliases"):
        Page("run")


def test_a_report_needs_no_torch():
    open_log().close("finished")
    code = "import sys, truestep.metrics.report as r; r.write_report('run', 'a/report.html')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
    assert Path("a/report.html").exists()
