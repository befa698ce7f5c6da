"""Prompts and answers embedded separately, and scored by their scaled cosine similarity."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import truestep as ts
from truestep.recipes.encoding import Tokens, encode, token_limit
from truestep.recipes.images import Processor
from truestep.recipes.pretrained import export_model, load_model, load_tokenizer, token_settings
from truestep.recipes.reward.comparisons import Comparison, preferences
from truestep.recipes.reward.settings import ModelSettings, RewardSpec


class Pair(NamedTuple):
    comparison: Comparison
    prompt: Tokens
    answers: list[Any]
    numbers: list[int]
    """An id for the prompt and for each answer. Equal texts have equal ids."""


class PairCollator:
    """Collates comparisons for a two-tower model.

    It has no `length` method on purpose: splitting a batch by length would lose in-batch negatives.
    """

    def __init__(self, prompts: Callable[[Any], Any], answers: Callable[[Any], Any]) -> None:
        self._prompts, self._answers = prompts, answers

    def __call__(self, pairs: list[Pair]) -> dict[str, Any]:
        return {
            "prompts": self._prompts([pair.prompt for pair in pairs]),
            "answers": self._answers([answer for pair in pairs for answer in pair.answers]),
            "numbers": torch.tensor([pair.numbers for pair in pairs]),
            **preferences([pair.comparison for pair in pairs]),
        }


class TextTowers(nn.Module):
    """Embeds prompts and answers with one shared encoder or two, by mean-pooling the last layer."""

    def __init__(self, settings: ModelSettings, tokenizer: Any) -> None:
        super().__init__()
        self._scale = settings.scale
        config = token_settings(settings, tokenizer)
        for name in ["encoder"] if settings.shared else ["prompt", "answer"]:
            self.add_module(name, load_model(settings, "AutoModel", "FEATURE_EXTRACTION", **config))

    def forward(
        self, prompts: dict[str, Tensor], answers: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        towers = list(self.children())
        return self._scale * _embed(towers[0], prompts), _embed(towers[-1], answers)


class ClipTowers(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.clip = load_model(settings, "AutoModel", None)
        if not hasattr(self.clip, "logit_scale"):
            kind = self.clip.config.model_type
            raise ts.UsageError(f"model.kind=clip needs a model like CLIP, and {kind} is not one.")

    def forward(self, prompts: dict[str, Tensor], answers: Tensor) -> tuple[Tensor, Tensor]:
        mask = prompts.get("attention_mask")
        output = self.clip(
            input_ids=prompts["input_ids"], attention_mask=mask, pixel_values=answers
        )
        return self.clip.logit_scale.exp() * output.text_embeds, output.image_embeds


class TwoTowers:
    def __init__(self, spec: RewardSpec) -> None:
        self._settings = settings = spec.model
        self._tokenizer = load_tokenizer(settings)
        self._processor = Processor(settings) if settings.kind == "clip" else None
        self.model = (
            ClipTowers(settings) if self._processor else TextTowers(settings, self._tokenizer)
        )
        tower = next(self.model.children())
        self._limit = token_limit(tower, self._tokenizer, spec.data.max_length)
        pad = ts.TokenCollator(self._tokenizer.pad_token_id)
        self.collate = PairCollator(pad, self._processor or pad)

    def samples(self, comparisons: list[Comparison], what: str, *, by_prompt: bool) -> list[Pair]:
        prompts = _numbered([each.prompt for each in comparisons])
        answers = _numbered([answer for c in comparisons for answer in (c.chosen, c.rejected)])
        prompt_inputs = encode(self._tokenizer, [list(prompts)], self._limit, f"{what}, prompts")
        answer_inputs = list(answers)
        if not self._processor:
            answer_inputs = encode(
                self._tokenizer, [answer_inputs], self._limit, f"{what}, answers"
            )
        pairs = []
        for each in comparisons:
            prompt, both = prompts[each.prompt], [answers[each.chosen], answers[each.rejected]]
            inputs = [answer_inputs[number] for number in both]
            pairs.append(Pair(each, prompt_inputs[prompt], inputs, [prompt, *both]))
        return pairs

    def scores(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        prompts, answers = (each.float() for each in model(batch["prompts"], batch["answers"]))
        own: Tensor = (prompts[:, None] * answers.view(len(prompts), 2, -1)).sum(2)
        # Use in-batch negatives only in training, so the eval loss does not depend on batching.
        if not (model.training and self._settings.in_batch_negatives):
            return own
        others = prompts @ ts.all_gather(answers).T
        numbers = batch["numbers"]
        return torch.cat([own, others.masked_fill(_related(numbers), -math.inf)], dim=1)

    def export(self, folder: Path) -> None:
        towers = dict(self.model.named_children())
        for name, tower in towers.items():
            place = folder / name if len(towers) > 1 else folder
            export_model(self._settings, tower, self._tokenizer, place)
        if self._processor:
            self._processor.save_pretrained(folder)


def _embed(encoder: nn.Module, tokens: dict[str, Tensor]) -> Tensor:
    hidden = encoder(**tokens).last_hidden_state
    if "attention_mask" in tokens:
        hidden = hidden * tokens["attention_mask"][..., None]
    return F.normalize(hidden.sum(1), dim=1)


def _related(numbers: Tensor) -> Tensor:
    """A mask of the answers, across all ranks, that each row must not use as negatives.

    Those are the answers to the same prompt, and duplicates of the row's own two answers.
    """
    everyone = ts.all_gather(numbers)
    same_prompt = numbers[:, :1] == everyone[:, 0].repeat_interleave(2)
    same_answer = (numbers[:, 1:, None] == everyone[:, 1:].flatten()).any(1)
    return same_prompt | same_answer


def _numbered(values: list[Any]) -> dict[Any, int]:
    return {value: number for number, value in enumerate(dict.fromkeys(values))}
