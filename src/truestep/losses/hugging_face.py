"""A Hugging Face model's own loss, with its targets counted."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep.distributed.shards import is_dtensor
from truestep.errors import UsageError
from truestep.losses.contract import Loss
from truestep.losses.cross_entropy import linear_cross_entropy
from truestep.utils.modules import eval_mode, unwrap

IGNORED = -100
_NEEDS_MORE = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)
"""How a trial fails on a model that needs more than tokens."""


def is_hugging_face(model: nn.Module) -> bool:
    base = _base(model)
    return hasattr(base, "config") and hasattr(base, "can_generate")


def mixes_packed_samples(model: nn.Module) -> bool:
    """Whether this is a Hugging Face model that is not shown to keep a row's samples apart.

    Recurrent models and encoders do not, and neither do those that build their own masks.
    """
    if not is_hugging_face(model):
        return False
    weight = next(model.parameters())
    if weight.is_meta or is_dtensor(weight) or not _base(model).can_generate():
        return True
    tokens = torch.tensor([[1, 2, 3, 4], [2, 1, 3, 4]] * 2, device=weight.device)
    places = torch.tensor([[0, 1, 0, 1]] * 2 + [[0, 1, 2, 3]] * 2, device=weight.device)
    with eval_mode(model):
        try:
            output = unwrap(model)(input_ids=tokens, position_ids=places, use_cache=False)
        except _NEEDS_MORE:
            return True
    packed, joined = output.logits[:, -1].float().unflatten(0, (2, 2)).diff(dim=1)
    return not packed.norm() < 0.01 * joined.norm()


def _base(model: nn.Module) -> Any:
    """The transformers model itself, from under torch's and peft's wrappers."""
    inner: Any = unwrap(model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


class ModelLoss:
    """The model returns a mean, so that mean times the right count is the sum that a step needs.

    A causal language model's head runs only where there is a target, and in chunks, provided
    that a trial shows the model's loss to be plain cross-entropy of that head's output.
    """

    def __init__(self, model: nn.Module) -> None:
        base = _base(model)
        generates = base.can_generate()
        self.perplexity = generates or type(base).__name__.endswith("ForMaskedLM")
        self._shifts = generates and not base.config.is_encoder_decoder
        takes_cache = generates and "use_cache" in inspect.signature(base.forward).parameters
        # A cache wastes memory, and with one transformers lets packed samples see each other.
        self._options = {"use_cache": False} if takes_cache else {}
        self._head: nn.Linear | None = None
        if self._shifts and not any(parameter.is_meta for parameter in model.parameters()):
            self._try_out(unwrap(model), base.get_output_embeddings())

    def __call__(self, model: nn.Module, batch: Any) -> Loss | Tensor:
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"The model's own loss needs batches that are dicts, not {type(batch).__name__}. "
                "Give the trainer a collate function or a loss function."
            )
        inputs = {**self._options, **batch}
        if "label" in inputs and "labels" not in inputs:
            inputs["labels"] = inputs.pop("label")
        labels = inputs.get("labels")
        if labels is not None and "shift_labels" not in inputs and self._head_is_whole():
            return self._head_on_targets(model, inputs)[0]
        output = model(**inputs)
        mean: Tensor | None = output.get("loss") if isinstance(output, Mapping) else None
        if mean is None:
            raise UsageError(
                f"The model returned no loss for a batch of {', '.join(batch)}. "
                "Add 'labels' to the samples, or give the trainer a loss function."
            )
        if not isinstance(labels, Tensor):
            return mean
        if "shift_labels" in inputs:
            labels = inputs["shift_labels"]
        elif self._shifts:
            labels = labels[..., 1:]
        count = (labels != IGNORED).count_nonzero()
        total = torch.where(count > 0, mean * count, 0.0)  # the mean of no targets is NaN
        return Loss(total, count, outputs=(output.get("logits"), inputs["labels"]))

    def _head_is_whole(self) -> bool:
        """Tensor parallelism and ZeRO-3 work through hooks that expect the head's real output."""
        head = self._head
        return head is not None and not head._forward_hooks and not head._forward_pre_hooks

    def _head_on_targets(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Loss, bool]:
        """The loss, and whether the model passed the head's output on untouched."""
        head: Any = self._head
        labels = nn.functional.pad(inputs.pop("labels")[..., 1:], (0, 1), value=IGNORED).flatten()
        positions = (labels != IGNORED).nonzero().squeeze(1)
        made = []

        # The loss is taken inside the model's forward pass, while FSDP has the weight whole.
        def total_in_place_of_logits(hidden: Tensor) -> Tensor:
            rows = hidden.flatten(0, -2).index_select(0, positions)
            total = linear_cross_entropy(rows, head.weight, labels[positions], head.bias)
            made.append(total.view(1, 1, 1))
            return made[0]

        head.forward = total_in_place_of_logits
        try:
            total = model(**inputs).logits
        finally:
            del head.forward
        return Loss(total.view(()), len(positions)), total is made[0]

    def _try_out(self, model: nn.Module, head: nn.Module | None) -> None:
        """Learn from a few tokens whether the model shifts its labels, and how it uses its head."""
        weight = next(model.parameters())
        if is_dtensor(weight):
            return
        tokens = torch.tensor([[1, 2, 3]], device=weight.device)
        inputs = {**self._options, "input_ids": tokens}
        with eval_mode(model):
            try:
                only_first = torch.where(tokens == 1, tokens, IGNORED)
                self._shifts = not model(**inputs, labels=only_first).loss > 0
                own = model(**inputs, labels=tokens).loss
                if self._shifts and type(head) is nn.Linear and "forward" not in vars(head):
                    self._head = head
                    ours, untouched = self._head_on_targets(model, {**inputs, "labels": tokens})
                    if not (untouched and math.isclose(ours.total / ours.count, own, rel_tol=1e-3)):
                        self._head = None
            except _NEEDS_MORE:
                self._head = None
