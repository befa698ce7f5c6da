"""Runs that release 0.1.0 stored resume to the weights and metrics that it reached itself."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import truestep as ts
from tests.stored_runs import programs
from tests.support import assert_close, read_lines

STORED = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_stored_run_resumes_to_the_same_weights_and_metrics(ranks, name):
    if name.startswith("zero"):
        pytest.importorskip("deepspeed")
    shutil.copytree(STORED / name / "run", "run")
    metrics = ranks(programs.PROGRAMS[name][0], programs.fit, name, "run")[0]

    # Processors differ in how they round 16-bit products.
    tolerance = 2e-3 if name == "fp16" else 1e-5
    assert_close(ts.load_weights("run"), load_file(STORED / name / "final.safetensors"), tolerance)
    expected = json.loads((STORED / name / "final.json").read_text())
    assert metrics == pytest.approx(expected, abs=tolerance)
    events = [(event["kind"], event["step"]) for event in read_lines(name="events.jsonl")]
    assert ("resume", programs.STOP) in events
    assert ("change", programs.STOP) not in events


def test_a_stored_runs_tracker_continues_with_the_steps_that_it_has_not_had():
    shutil.copytree(STORED / "tracker" / "run", "run")
    (ledger,) = Path("run/trackers").glob("Recorder-*.json")
    trainer = programs.build("tracker", "run")
    trainer.fit()
    (tracker,) = trainer.config.log.trackers
    assert tracker.steps == [4, 5, 6, 7, 8]
    assert ledger.stem == f"Recorder-{tracker.run_id}"
