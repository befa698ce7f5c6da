"""A saved run's scores and weights are never passed off as those of other settings."""

import json

import pytest

from tests.cli.helpers import TRAIN
from tests.recipes.helpers import run_cli, summary


def test_a_finished_run_scores_a_new_test_set():
    run_cli(*TRAIN)
    before = summary("run")["test/loss"]
    run_cli(*TRAIN, "data.test_size=9", "trainer.log.every=3")
    expected = json.loads(run_cli("evaluate", "run", "data.test_size=9"))["test/loss"]
    assert summary("run")["test/loss"] == expected != before


@pytest.mark.parametrize("change", ["optimizer.lr=0.5", "trainer.batch_size=2", "model.gain=2"])
def test_a_finished_run_refuses_a_setting_that_shapes_the_weights(change, capfd):
    run_cli(*TRAIN, "model.gain=1")
    run_cli(*TRAIN, "model.gain=1", change, code=2)
    assert change.partition("=")[0].removeprefix("trainer.") in capfd.readouterr().err
