"""Detects the data's format, and splits the data into training, validation and test sets."""

from collections.abc import Callable, Sequence
from typing import Any

import truestep as ts
from truestep.recipes import files
from truestep.recipes.base import is_table
from truestep.recipes.lm.corpus import Corpus, Windows
from truestep.recipes.lm.settings import Format, LmData, LmSpec
from truestep.recipes.lm.vocabulary import Vocabulary


def find_format(spec: LmSpec) -> Format:
    if spec.model.format is not None:
        return spec.model.format
    data = spec.data
    path = files.expand(data.train)[0]
    if not is_table(path):
        return "text"
    names = data.columns
    needs: dict[Format, list[str]] = {
        "chat": [names.messages],
        "pairs": [names.prompt, names.completion],
        "text": [names.text],
    }
    # If the user has named a column, try only the formats that read it.
    defaults = type(names)().model_dump().values()
    meant = {kind: need for kind, need in needs.items() if not set(need) <= set(defaults)}
    faults = []
    for kind, need in (meant or needs).items():
        try:
            next(files.read_rows(path, need, skip_incomplete=True))
        except ts.UsageError as fault:
            faults.append(str(fault))
        else:
            return kind
    if len(set(faults)) == 1:
        raise ts.UsageError(faults[0])
    raise ts.UsageError(
        f"{faults[-1]}. The recipe reads a column of text, of messages, or prompt and completion. "
        "Name yours in data.columns, as in data.columns.completion=answer."
    )


def read_splits(spec: LmSpec, read: Callable[[Sequence[str], str], Any]) -> dict[str, Any]:
    """Read the data sets that this command needs, by name. `read` must return a sequence."""
    data = spec.data
    if spec.purpose == "use":
        return {}
    holds_out = data.valid is None and data.hold_out > 0
    needs_train = spec.purpose == "train" or holds_out
    sources = {"train": data.train if needs_train else None, "valid": data.valid, "test": data.test}
    sets = {name: read(source, f"data.{name}") for name, source in sources.items() if source}
    if holds_out:
        whole = sets["train"]
        cut = int(len(whole) * (1 - data.hold_out))
        if not cut:
            raise ts.UsageError("data.train is too small to hold any out. Set data.hold_out=0.")
        sets |= {"train": whole[:cut], "valid": whole[cut:]}
        ts.say(f"Validating on the last {data.hold_out * 100:g}% of data.train.")
    return sets


def text_windows(spec: LmSpec, vocabulary: Vocabulary, length: int) -> dict[str, Windows]:
    """Tokenize each data set, and cut it into windows that have `length` target tokens each."""
    sets = read_splits(spec, lambda source, _: corpus(spec.data, source).tokens(vocabulary))
    for name, tokens in sets.items():
        least = length + 1 if name == "train" else 2
        if len(tokens) < least:
            raise ts.UsageError(
                f"The {name} text has {len(tokens):,} tokens, and needs at least {least:,}. "
                "Give it more text, or lower data.max_length."
            )
    return {name: Windows(each, length, training=name == "train") for name, each in sets.items()}


def corpus(data: LmData, source: Sequence[str]) -> Corpus:
    return Corpus(source, data.columns.text, data.cache)
