"""From the trainer's `loss` argument to a loss function."""

from typing import Any, NoReturn

import torch
from torch import nn

from truestep.errors import UsageError, check_signature
from truestep.losses.contract import LossFunction
from truestep.losses.hugging_face import ModelLoss, is_hugging_face
from truestep.losses.supervised import Supervised, is_criterion


def choose_loss(loss: Any, model: nn.Module, device: torch.device) -> LossFunction:
    """The user's loss function, checked, or else the model's own."""
    if loss is None:
        return ModelLoss(model) if is_hugging_face(model) else missing_loss
    if is_criterion(loss):
        raise UsageError(
            "loss is called with the model and a batch, not with outputs and targets. "
            "Wrap it: loss=ts.Supervised(criterion)."
        )
    if not callable(loss):
        raise UsageError(f"loss must be a function of the model and a batch, not {loss!r:.80}.")
    check_signature(loss, "loss", "model", "batch")
    return loss.to(device) if isinstance(loss, Supervised | nn.Module) else loss


def missing_loss(*_: object) -> NoReturn:
    raise UsageError(
        "The trainer has no loss. Give it loss=ts.Supervised(criterion), or a function "
        "loss(model, batch). Only a Hugging Face model brings its own."
    )
