"""Trains a Hugging Face causal language model on plain text, prompt-completion pairs or chats."""

import functools
from collections.abc import Iterator
from typing import Any

import truestep as ts
from truestep.recipes import files
from truestep.recipes.base import Job, is_table
from truestep.recipes.generation import answer
from truestep.recipes.lm.corpus import input_ids_and_labels
from truestep.recipes.lm.dialogues import Dialogues, as_chat
from truestep.recipes.lm.settings import LmSpec
from truestep.recipes.lm.splits import find_format, read_splits, text_windows
from truestep.recipes.lm.vocabulary import Subwords
from truestep.recipes.pretrained import (
    context_of,
    export_model,
    load_model,
    load_tokenizer,
    token_settings,
)

_LONGEST_DEFAULT_WINDOW = 1024


def build(spec: LmSpec) -> Job:
    settings, data = spec.model, spec.data
    kind = find_format(spec)
    tokenizer = load_tokenizer(settings)
    model = load_model(
        settings, "AutoModelForCausalLM", "CAUSAL_LM", **token_settings(settings, tokenizer)
    )
    context = context_of(model, tokenizer, data.max_length)
    dialogues = Dialogues(data, tokenizer, data.max_length or context, kind)
    collate: Any
    if kind == "text":
        length = data.max_length or min(context, _LONGEST_DEFAULT_WINDOW)
        sets, collate = text_windows(spec, Subwords(tokenizer), length - 1), input_ids_and_labels
    else:
        sets = read_splits(spec, dialogues.read)
        collate = ts.TokenCollator(tokenizer.pad_token_id or 0, pack=data.pack)
    trainer = spec.make_trainer(
        model,
        sets.get("train"),
        valid_data=sets.get("valid"),
        test_data=sets.get("test"),
        collate=collate,
    )

    new_tokens = min(settings.generation.max_new_tokens, context // 2)

    def complete(model: Any, prompts: list[list[int]]) -> list[str]:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        options = settings.generation.options(trainer, room=new_tokens)
        written = model.generate(
            **batch.to(trainer.device), **options, pad_token_id=tokenizer.pad_token_id
        )
        new = written[:, batch["input_ids"].shape[1] :]
        return list(tokenizer.batch_decode(new, skip_special_tokens=True))

    def completions(prompts: list[Any]) -> Iterator[str]:
        encoded, room = list(dialogues.encode_prompts(prompts)), context - new_tokens
        if cut := sum(len(tokens) > room for tokens in encoded):
            ts.warn(f"Cut {cut:,} of {len(encoded):,} prompts to their last {room:,} tokens.")
        return answer(trainer, [tokens[-room:] for tokens in encoded], complete)

    def predict(inputs: list[str]) -> Iterator[dict[str, Any]]:
        prompts = _read_prompts(inputs, spec, chats=kind == "chat")
        for prompt, completion in zip(prompts, completions(prompts), strict=True):
            yield {"prompt": prompt, "completion": completion}

    def sample() -> str:
        gap = "" if kind == "text" else "\n"
        return f"{settings.prompt}{gap}{next(completions([settings.prompt]))}"

    export = functools.partial(export_model, settings, model, tokenizer)
    return Job(trainer, predict, export, sample if settings.prompt else None, {"format": kind})


def _read_prompts(inputs: list[str], spec: LmSpec, chats: bool) -> list[Any]:
    """Read prompts as text or as chats. A chat's final assistant turn is dropped."""
    columns = spec.data.columns
    if not (chats and is_table(files.expand(inputs)[0])):
        return files.read_table(inputs, [columns.prompt]).text(columns.prompt)
    rows = files.read_rows(inputs, [columns.messages])
    whole = (as_chat(row[columns.messages], place) for place, row in rows)
    return [chat[:-1] if chat[1:] and chat[-1]["role"] == "assistant" else chat for chat in whole]
