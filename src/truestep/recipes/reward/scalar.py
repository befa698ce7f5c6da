"""A reward model that encodes a prompt and an answer together, and outputs one score."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import truestep as ts
from truestep.recipes.encoding import Tokens, encode, load_classifier, token_limit
from truestep.recipes.pretrained import export_model, load_tokenizer
from truestep.recipes.reward.comparisons import Comparison, preferences
from truestep.recipes.reward.settings import RewardSpec

_MAX_COMPARISONS = 36
"""The maximum comparisons in one sample, to bound memory. Nine answers make 36 pairs."""


class Group(NamedTuple):
    """Comparisons of one prompt, with the tokens of each answer that they involve."""

    comparisons: list[Comparison]
    answers: dict[str, Tokens]


class GroupCollator:
    def __init__(self, tokenizer: Any) -> None:
        self._pad = ts.TokenCollator(tokenizer.pad_token_id)

    def length(self, group: Group) -> int:
        """The group's padded token count, which the trainer uses to split a batch by length."""
        return len(group.answers) * max(map(self._pad.length, group.answers.values()))

    def __call__(self, groups: list[Group]) -> dict[str, Any]:
        answers: list[Tokens] = []
        pairs: list[tuple[int, int]] = []
        for group in groups:
            rows = {answer: row for row, answer in enumerate(group.answers, len(answers))}
            pairs += [(rows[each.chosen], rows[each.rejected]) for each in group.comparisons]
            answers += group.answers.values()
        comparisons = [each for group in groups for each in group.comparisons]
        return {
            "answers": self._pad(answers),
            "pairs": torch.tensor(pairs),
            **preferences(comparisons),
        }


class ScalarHead:
    def __init__(self, spec: RewardSpec) -> None:
        self._settings = spec.model
        self._tokenizer = load_tokenizer(spec.model)
        self.model = load_classifier(spec.model, self._tokenizer, ["reward"])
        self._limit = token_limit(self.model, self._tokenizer, spec.data.max_length)
        self.collate = GroupCollator(self._tokenizer)

    def samples(self, comparisons: list[Comparison], what: str, *, by_prompt: bool) -> list[Group]:
        texts = list(
            dict.fromkeys((c.prompt, a) for c in comparisons for a in (c.chosen, c.rejected))
        )
        columns = [list(column) for column in zip(*texts, strict=True)]
        tokens = dict(zip(texts, encode(self._tokenizer, columns, self._limit, what), strict=True))
        groups: list[Group] = []
        latest: dict[str, Group] = {}
        for each in comparisons:
            group = latest.get(each.prompt) if by_prompt else None
            if group is None or len(group.comparisons) == _MAX_COMPARISONS:
                groups.append(group := Group([], {}))
                latest[each.prompt] = group
            group.comparisons.append(each)
            group.answers.update({a: tokens[each.prompt, a] for a in (each.chosen, each.rejected)})
        return groups

    @staticmethod
    def scores(model: nn.Module, batch: dict[str, Any]) -> Tensor:
        # Index with F.embedding, since plain indexing has a non-deterministic backward pass.
        return F.embedding(batch["pairs"], model(**batch["answers"]).logits.float()).squeeze(2)

    def export(self, folder: Path) -> None:
        export_model(self._settings, self.model, self._tokenizer, folder)
