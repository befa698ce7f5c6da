"""A reward model, trained on which of two answers to a prompt is better."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

import truestep as ts
from truestep.recipes.base import Job
from truestep.recipes.files import read_table
from truestep.recipes.held_out import hold_out, keeping_best, needs_training_files
from truestep.recipes.reward.comparisons import (
    Comparison,
    answers_in,
    preference_loss,
    read_comparisons,
)
from truestep.recipes.reward.scalar import ScalarHead
from truestep.recipes.reward.settings import RewardSpec
from truestep.recipes.reward.towers import TwoTowers

Scorer = ScalarHead | TwoTowers


def build(spec: RewardSpec) -> Job:
    comparisons = {} if spec.purpose == "use" else _read_sets(spec)
    scorer = ScalarHead(spec) if spec.model.kind == "scalar" else TwoTowers(spec)
    # Evaluation always groups by prompt: the result is the same, and each answer is scored once.
    sets = {
        name: scorer.samples(rows, f"data.{name}", by_prompt=spec.data.by_prompt or name != "train")
        for name, rows in comparisons.items()
    }
    cadences = {"valid": None, "out_of_domain": spec.data.out_of_domain_every}
    valid = {
        name: ts.Validation(sets[name], every=cadences[name]) for name in cadences if name in sets
    }
    trainer = spec.make_trainer(
        scorer.model,
        sets.get("train"),
        loss=functools.partial(_loss, scorer),
        valid_data=valid or None,
        test_data=sets.get("test"),
        collate=scorer.collate,
        config=keeping_best(spec.trainer, "accuracy") if "valid" in sets else spec.trainer,
    )
    predict = functools.partial(_predict, trainer, scorer, spec)
    return Job(trainer, predict=predict, export=scorer.export)


def _read_sets(spec: RewardSpec) -> dict[str, list[Comparison]]:
    data = spec.data
    names = ["train"] if needs_training_files(spec) else []
    sets = {
        name: read_comparisons(files, data, images=spec.model.kind == "clip")
        for name in (*names, "valid", "out_of_domain", "test")
        if (files := getattr(data, name))
    }
    if data.hold_out and not data.valid:
        whole = sets["train"]
        sides = hold_out([each.prompt for each in whole], data.hold_out, "prompts")
        sets["train"], sets["valid"] = ([whole[row] for row in side] for side in sides)
    if "valid" in sets and all(each.tie for each in sets["valid"]):
        raise ts.UsageError("Every validation pair is a tie, so there is no accuracy to measure.")
    return sets


def _loss(scorer: Scorer, model: nn.Module, batch: dict[str, Any]) -> ts.Loss:
    return preference_loss(scorer.scores(model, batch), batch)


def _predict(
    trainer: "ts.Trainer", scorer: Scorer, spec: RewardSpec, files: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield a score for each row's answer, or two scores if rows have chosen and rejected ones."""
    data, images = spec.data, spec.model.kind == "clip"
    first = (data.chosen, "answer", "response", "completion", "image")
    table = read_table(files, [data.prompt, first], [data.rejected])
    paired = data.rejected in table
    columns = (data.chosen, data.rejected if paired else data.chosen)
    answers = [answers_in(table, column, images=images) for column in columns]
    comparisons = list(map(Comparison, table.text(data.prompt), *answers))
    samples = scorer.samples(comparisons, ", ".join(files), by_prompt=False)
    for chosen, rejected in trainer.predict(samples, scorer.scores).tolist():
        yield {"chosen_score": chosen, "rejected_score": rejected} if paired else {"score": chosen}
