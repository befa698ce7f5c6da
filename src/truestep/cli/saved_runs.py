"""`truestep evaluate`, `predict` and `export`, which read a run and leave it as it is."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import truestep as ts
from truestep.checkpoint.export import export_weights
from truestep.checkpoint.load import open_checkpoint
from truestep.cli.config_file import is_override, read_yaml, resolve
from truestep.cli.jobs import Recipe, check
from truestep.cli.rows import Row, as_rows, check_destination, write_rows
from truestep.cli.training import Layout
from truestep.errors import UsageError, nearest
from truestep.metrics.redaction import flatten
from truestep.recipes.base import Job, Purpose
from truestep.utils.filesystems import locate

# These describe the job that trained the model, which may have had other hardware.
_NOT_CARRIED = ("parallel", "device", "compile", "init_from", "log", "debug")


class SavedRun:
    def __init__(self, path: str, weights: str | None) -> None:
        self.path = path
        folder = re.sub(r"[/\\]checkpoints[/\\][^/\\]+$", "", path.rstrip("/\\"))
        system, inner = locate(config := f"{folder}/config.yaml")
        if not system.exists(inner):
            open_checkpoint(path)  # It tells what is wrong if this is no run at all.
        self.values = read_yaml(config) if system.exists(inner) else {}
        if weights is None:
            wants_best = self.values.get("trainer", {}).get("valid", {}).get("load_best")
            weights = "best" if wants_best and folder == path.rstrip("/\\") else "newest"
        if weights not in ("newest", "best") and not weights.isdecimal():
            raise UsageError(f"--weights is newest, best or a step, not {weights!r}.")
        self.which: Any = int(weights) if weights.isdecimal() else weights

    def recipe(self, overrides: Sequence[str], purpose: Purpose) -> Recipe:
        if "recipe" not in self.values:
            raise UsageError(
                f"{self.path} was not trained from a config file, so its model cannot be built "
                "here. In Python, use trainer.load(path) or ts.load_weights(path)."
            )
        trainer = {k: v for k, v in self.values.get("trainer", {}).items() if k not in _NOT_CARRIED}
        return check(resolve(self.values | {"trainer": trainer}, overrides), purpose)

    def load(self, job: Job) -> Job:
        job.trainer.load(self.path, self.which)
        return job


def evaluate(
    run: str, overrides: Sequence[str], split: str | None, weights: str | None, nproc: int
) -> None:
    saved = SavedRun(run, weights)
    recipe = saved.recipe(overrides, "evaluate")
    Layout(nproc).hand_over(["evaluate", run, *overrides, *_flags(split=split, weights=weights)])
    trainer = saved.load(recipe.job()).trainer
    sets = trainer.valid_data | trainer.test_data
    if not sets:
        raise UsageError(f"{run} has no data to score. Add data.test=FILE to the command.")
    if split is not None and split not in sets:
        raise UsageError(f"--split: there is no set named {split!r}. {nearest(split, sets)}")
    metrics = trainer.evaluate(sets if split is None else {split: sets[split]})
    if trainer.ranks.rank == 0:
        print(json.dumps(metrics, indent=2), flush=True)


def predict(
    run: str, arguments: Sequence[str], out: Path | None, weights: str | None, nproc: int
) -> None:
    overrides = [each for each in arguments if is_override(each) and not Path(each).exists()]
    inputs = [each for each in arguments if each not in overrides]
    check_destination(out)
    saved = SavedRun(run, weights)
    recipe = saved.recipe(overrides, "use")
    if out is not None:
        _spare_inputs(out, [*inputs, *flatten(recipe.file.values.get("data") or {}).values()])
    Layout(nproc).hand_over(["predict", run, *arguments, *_flags(out=out, weights=weights)])
    job = saved.load(recipe.job())
    rows = _predictions(job, inputs, recipe)
    if job.trainer.ranks.rank > 0:
        for _ in rows:  # Every rank does its share of each step.
            pass
    elif (count := write_rows(rows, out)) and out is not None:
        ts.say(f"Wrote {count:,} rows to {out}")


def export(run: str, out: Path, overrides: Sequence[str], weights: str | None) -> None:
    saved = SavedRun(run, weights)
    if out.suffix == ".safetensors":
        export_weights(run, out, saved.which)
        ts.say(f"Wrote {out}")
        return
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} already exists. Name a new folder, or a .safetensors file.")
    job = None
    if "recipe" in saved.values:
        job = saved.recipe(
            ["trainer.device=cpu", "trainer.precision=fp32", *overrides], "use"
        ).job()
    with contextlib.ExitStack() as stack:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            beside = stack.enter_context(tempfile.TemporaryDirectory(".partial", dir=out.parent))
        except OSError as error:
            raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
        # The folder gets its name only once it is complete.
        (folder := Path(beside, "export")).mkdir()
        if job is None or job.export is None:
            export_weights(run, folder / "model.safetensors", saved.which)
        else:
            saved.load(job)
            job.export(folder)
        folder.replace(out.absolute())
    ts.say(f"Wrote {out}")


def _spare_inputs(out: Path, sources: Iterable[Any]) -> None:
    """`sources` are paths, globs and lists of them, among other settings."""
    for source in sources:
        if isinstance(source, list):
            _spare_inputs(out, source)
        elif isinstance(source, str) and "\0" not in source and out.exists():
            named = os.path.realpath(source)
            if str(out.resolve()) == named or fnmatchcase(str(out.resolve()), named):
                raise UsageError(f"--out {out} is also an input. Name another file.")


def _predictions(job: Job, inputs: list[str], recipe: Recipe) -> Iterable[Row]:
    if job.predict is not None:
        inputs = inputs or getattr(recipe.spec.data, "test", None) or []
        if not inputs:
            raise UsageError("Name a file to predict for: the run has no data.test.")
        return job.predict([inputs] if isinstance(inputs, str) else inputs)
    if inputs or not job.trainer.test_data:
        raise UsageError(
            f"The recipe {recipe.spec.recipe} predicts only for its trainer's test_data. "
            "Give it that, or return Job(trainer, predict=...) to read other files."
        )
    test = next(iter(job.trainer.test_data.values()))
    steps = job.trainer.predict_batches(test.data, collate=test.collate)
    return (row for outputs in steps for row in as_rows(outputs))


def _flags(**options: object) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items() if value is not None]
