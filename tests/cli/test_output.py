"""What the commands write stays text, in a spreadsheet and in a terminal."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import RECIPE, TRAIN
from tests.recipes.helpers import read_rows, run_cli

FORMULAS = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1+1", " =1+1"]
PLAIN = ["-1", "+2.5", "-1e-3", "-", "a=b", "a\r=1+1", "\x1b[2J\x9b2J"]
ECHO = f"""
from truestep.recipes.base import Job

def echo(spec):
    rows = [{{"=text": text, "number": -1}} for text in {FORMULAS + PLAIN!r}]
    return Job(build(spec), predict=lambda files: rows, sample=lambda: "a\\x1b]0;title\\x07")

class Talk(ts.Callback):
    def on_step_end(self, trainer):
        print("step", trainer.step, flush=True)
        if trainer.step == 1:
            input()

def talk(spec):
    loss = ts.Supervised(torch.nn.MSELoss())
    return spec.make_trainer(torch.nn.Linear(3, 1), points(20), loss=loss, callbacks=[Talk()])
"""


@pytest.fixture(autouse=True)
def _more_recipes(project):
    Path("project/my_recipe.py").write_text(RECIPE + ECHO)


@pytest.mark.parametrize(("out", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_text_is_no_formula_and_numbers_stay_numbers(out, delimiter):
    run_cli(*TRAIN, "recipe=my_recipe:echo")
    run_cli("predict", "run", "input.txt", "--out", out)
    with Path(out).open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["'=text", "number"]
    assert rows == [[f"'{text}", "-1"] for text in FORMULAS] + [[text, "-1"] for text in PLAIN]


def test_no_control_character_reaches_the_terminal(capfd):
    shown = run_cli(*TRAIN, "recipe=my_recipe:echo")
    shown += (predicted := run_cli("predict", "run", "input.txt"))
    assert [row["=text"] for row in read_rows(predicted)] == FORMULAS + PLAIN
    run_cli("evaluate", "\x1b[2J", code=2)
    assert not {"\x1b", "\x9b", "\x07"} & set(shown + capfd.readouterr().err)


@pytest.mark.parametrize(("number", "code"), [(None, 0), (signal.SIGTERM, 143)])
def test_a_run_outlives_the_reader_of_its_output(number, code):
    command = [sys.executable, "-m", "truestep", *TRAIN, "recipe=my_recipe:talk"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes) as process:
        assert b"step 1\n" in iter(process.stdout.readline, b"")
        process.stdout.close()
        if number is not None:
            os.kill(process.pid, number)
        process.stdin.write(b"\n")
    assert process.returncode == code
    last = json.loads(Path("run/events.jsonl").read_text().splitlines()[-1])
    assert last["kind"] == ("stop" if code else "finish")
    assert list(Path("run").glob("checkpoints/step_*/manifest.json"))
