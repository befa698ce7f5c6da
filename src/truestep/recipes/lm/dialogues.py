"""Tokenizes prompt-completion pairs and chats into samples whose loss covers only the answers."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truestep as ts
from truestep.recipes import files
from truestep.recipes.lm.corpus import IGNORED
from truestep.recipes.lm.settings import Format, LmData

Sample = dict[str, NDArray[Any]]
Chat = list[dict[str, Any]]

_ROWS_AT_ONCE = 4096
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Dialogues:
    def __init__(self, settings: LmData, tokenizer: Any, max_length: int, kind: Format) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._chat = kind == "chat"
        self._template = settings.template if kind == "pairs" else "{prompt}"
        if self._chat and not (settings.chat_template or tokenizer.chat_template):
            ts.say("The tokenizer has no chat template, so each turn starts with its role.")
        if self._chat:
            tokenizer.chat_template = (
                settings.chat_template or tokenizer.chat_template or _PLAIN_CHAT
            )

    def read(self, source: Sequence[str], name: str) -> list[Sample]:
        samples, rows, cut = [], 0, 0
        for tokens, labels in self._chats(source) if self._chat else self._pairs(source):
            rows += 1
            kept = np.array(labels[: self._max_length], np.int32)
            if (kept[1:] != IGNORED).any():
                cut += len(tokens) > len(kept)
                samples.append(
                    {"input_ids": np.array(tokens[: len(kept)], np.int32), "labels": kept}
                )
        limit = f"{self._max_length:,} tokens (data.max_length)"
        if not samples:
            raise ts.UsageError(f"{name}: no row has an answer within {limit}.")
        if cut:
            ts.warn(f"{name}: cut {cut:,} of {rows:,} rows short at {limit}.")
        if left_out := rows - len(samples):
            ts.warn(
                f"{name}: left out {left_out:,} of {rows:,} rows with no answer within {limit}."
            )
        return samples

    def encode_prompts(self, prompts: Sequence[Any]) -> Iterator[list[int]]:
        """Tokenize prompts exactly as training does. A prompt may be text or a chat."""
        if self._chat:
            chats = ([{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts)
            return self._encode(self._render(chat, add_generation_prompt=True) for chat in chats)
        first = self._tokenizer.bos_token_id
        start = [first] if self._tokenizer("")["input_ids"][:1] == [first] else []
        texts = (self._template.rstrip(" ").replace("{prompt}", prompt) for prompt in prompts)
        return (start + tokens for tokens in self._encode(texts))

    def _pairs(self, source: Sequence[str]) -> Iterator[tuple[list[int], list[int]]]:
        columns, template = self._settings.columns, self._template
        table = files.read_table(source, [columns.prompt, columns.completion], skip_incomplete=True)
        # Move the template's trailing space to the answer: tokenizers join it to the next word.
        space = template[len(template.rstrip(" ")) :]
        end = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        prompts = self.encode_prompts(table.text(columns.prompt))
        answers = self._encode(space + text for text in table.text(columns.completion))
        for asked, answer in zip(prompts, answers, strict=True):
            yield asked + answer + end, [IGNORED] * len(asked) + answer + end

    def _chats(self, source: Sequence[str]) -> Iterator[tuple[list[int], list[int]]]:
        column = self._settings.columns.messages
        refusal = ts.require("jinja2", "recipes").TemplateError
        for place, row in files.read_rows(source, [column], skip_incomplete=True):
            chat = as_chat(row[column], place)
            try:
                tokens, answers = self._find_answers(chat)
            except (refusal, ts.UsageError) as error:
                raise ts.UsageError(f"{place[0]} {place[1]}: chat template: {error}") from None
            yield tokens, np.where(answers, tokens, IGNORED).tolist()

    def _find_answers(self, chat: Chat) -> tuple[list[int], Any]:
        if _MARKS_ANSWERS.search(self._tokenizer.get_chat_template()):
            marked = self._tokenizer.apply_chat_template(
                chat, return_dict=True, return_assistant_tokens_mask=True
            )
            return marked["input_ids"], marked["assistant_masks"]
        text = self._render(chat)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = np.array([end for _, end in encoded["offset_mapping"]])
        answers = np.zeros(len(ends), bool)
        for turn in (i for i in range(1, len(chat)) if chat[i]["role"] == "assistant"):
            before = self._render(chat[:turn], add_generation_prompt=True)
            through = self._render(chat[: turn + 1])
            if not (text.startswith(through) and through.startswith(before)):
                raise ts.UsageError(
                    "it rewrites earlier turns, so the answers cannot be found. "
                    "Set data.chat_template to one that marks them with {% generation %}."
                )
            answers |= (len(before) < ends) & (ends <= len(through))
        return encoded["input_ids"], answers

    def _render(self, chat: Chat, **options: bool) -> str:
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **options))

    def _encode(self, texts: Iterator[str]) -> Iterator[list[int]]:
        while some := list(islice(texts, _ROWS_AT_ONCE)):
            yield from self._tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]


def as_chat(value: Any, place: tuple[str, int]) -> Chat:
    """Return a table cell as a validated list of messages. JSON text, as in a CSV, is parsed."""
    try:
        chat: Chat = json.loads(value) if isinstance(value, str) else value
        if chat and all(isinstance(turn["role"], str) and "content" in turn for turn in chat):
            return chat
    except (ValueError, TypeError, KeyError):
        pass
    raise ts.UsageError(
        f"{place[0]} {place[1]}: a chat is a list such as "
        f'[{{"role": "user", "content": "Hello"}}], not {value!r:.80}.'
    )
