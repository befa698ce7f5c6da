"""Loading text classifiers, and tokenizing single texts or pairs for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truestep as ts
from truestep.recipes.pretrained import HubModel, context_of, load_model, token_settings

Tokens = dict[str, NDArray[np.int32]]

_CHUNK = 4096


def token_limit(model: Any, tokenizer: Any, max_length: int | None) -> int:
    """The maximum tokens in a sample: `max_length` if it is set, or else the model's limit."""
    context = context_of(model, tokenizer, max_length)
    # Apply the tokenizer's limit too, since RoBERTa's config overstates its length by two.
    limit: int = min(max_length or context, tokenizer.model_max_length)
    if limit <= tokenizer.num_special_tokens_to_add(pair=True):
        raise ts.UsageError(f"data.max_length={limit} leaves room for special tokens alone.")
    return limit


def load_classifier(settings: HubModel, tokenizer: Any, outputs: list[str]) -> Any:
    """Load a sequence classifier whose head has one logit for each name in `outputs`."""
    config = token_settings(settings, tokenizer) | {"pad_token_id": tokenizer.pad_token_id}
    config |= named_head(outputs)
    return load_model(settings, "AutoModelForSequenceClassification", "SEQ_CLS", **config)


def named_head(outputs: list[str]) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(outputs)}
    return {"id2label": dict(enumerate(outputs)), "label2id": numbers}


def encode(tokenizer: Any, columns: list[list[str]], limit: int, what: str) -> list[Tokens]:
    """Tokenize one column, or two as pairs. Warns of how many were truncated to `limit`."""
    options = {"return_attention_mask": False, "verbose": False}
    samples: list[Tokens] = []
    for start in range(0, len(columns[0]), _CHUNK):
        chunk = tokenizer(*(column[start : start + _CHUNK] for column in columns), **options)
        samples += (_compact(chunk, row) for row in zip(*chunk.values(), strict=True))
    long = [row for row, sample in enumerate(samples) if len(sample["input_ids"]) > limit]
    for row in long:
        texts = (column[row] for column in columns)
        cut = tokenizer(*texts, truncation=True, max_length=limit, **options)
        samples[row] = _compact(cut, cut.values())
    if long:
        ts.warn(f"{what}: cut {len(long):,} of {len(samples):,} texts to {limit} tokens.")
    return samples


def _compact(names: Iterable[str], fields: Iterable[list[int]]) -> Tokens:
    return {name: np.array(field, np.int32) for name, field in zip(names, fields, strict=True)}
