"""Validation data taken from the training data, and keeping the checkpoint that does best on it."""

from collections.abc import Sequence
from typing import Annotated

import xxhash
from pydantic import Field

import truestep as ts

HeldOutShare = Annotated[float, Field(gt=0, lt=1)]


def hold_out(groups: Sequence[str], share: float, what: str) -> tuple[list[int], list[int]]:
    """The rows to train on and to validate on. Rows of one group stay together.

    The run's seed plays no part, so runs that differ in it are validated on the same rows.
    """
    shuffled = sorted(
        set(groups), key=lambda group: xxhash.xxh3_64_intdigest(ascii(group).encode())
    )
    held = set(shuffled[: round(share * len(shuffled))])
    if not 0 < len(held) < len(shuffled):
        raise ts.UsageError(
            f"data.hold_out={share:g} of {len(shuffled)} {what} leaves one side empty."
            " Change it, or set data.valid."
        )
    ts.say(f"Holding out {len(held):,} of {len(shuffled):,} {what} for validation.")
    train = [row for row, group in enumerate(groups) if group not in held]
    return train, [row for row, group in enumerate(groups) if group in held]


def keeping_best(config: ts.Config, score: str) -> ts.Config:
    """The config, with defaults that keep the checkpoint with the best `score` and end with it."""

    def by_default(section: ts.Settings, **defaults: object) -> ts.Settings:
        unset = defaults.keys() - section.model_fields_set
        return section.model_copy(update={key: defaults[key] for key in unset})

    checkpoint = by_default(config.checkpoint, keep_best=1)
    kept = config.checkpoint.keep_best > 0 or "keep_best" not in config.checkpoint.model_fields_set
    valid = by_default(config.valid, score=[score], load_best=kept)
    return config.model_copy(update={"checkpoint": checkpoint, "valid": valid})
