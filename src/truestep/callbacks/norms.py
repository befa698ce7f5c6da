"""Norms of the gradients and the weights, overall and by module."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from truestep.callbacks.base import Callback
from truestep.errors import UsageError

if TYPE_CHECKING:
    from truestep.trainer import Trainer

# Matches a parameter name up to its first index, as in `layers.3`. If it has no index, matches up
# to the first part that ends in a digit, as in `block3`.
_BLOCK = re.compile(r"(?:[^.]+\.)*?\d+(?=\.)|.*?\d(?=\.)")


class Norms(Callback):
    """Logs `grad_norm/<module>` before clipping, and `weight_norm/<module>` after the update.

    `<module>` is a numbered block such as `layers.3`, a layer outside such blocks, or `all` for the
    whole model. With `depth`, modules are instead grouped by the first `depth` parts of their
    dotted names. `every` is in steps, and by default follows `log.every`.
    """

    passive = True

    def __init__(self, every: int | None = None, *, depth: int | None = None) -> None:
        for name, value, least in (("every", every, 1), ("depth", depth, 0)):
            if value is not None and (not isinstance(value, int) or value < least):
                raise UsageError(f"Norms' {name} is a whole number from {least}, not {value!r}.")
        self._every = every
        self._depth = depth

    def setup(self, trainer: "Trainer") -> None:
        lines = trainer.config.log.every
        self._period = self._every or (lines.amount if lines.unit == "step" else 100)

    def on_update_start(self, trainer: "Trainer") -> None:
        if (trainer.step + 1) % self._period == 0:
            self._gradients = self._by_module(trainer, "gradients", "grad_norm")

    def on_step_end(self, trainer: "Trainer") -> None:
        if trainer.step % self._period == 0:
            trainer.log(self._gradients | self._by_module(trainer, "weights", "weight_norm"))

    def _by_module(
        self, trainer: "Trainer", kind: Literal["weights", "gradients"], prefix: str
    ) -> dict[str, Tensor]:
        groups = defaultdict(list)
        for name, norm in trainer.engine.norms(kind).items():
            for group in dict.fromkeys(("all", self._module(name))):
                groups[f"{prefix}/{group}"].append(norm)
        return {key: torch.linalg.vector_norm(torch.stack(norms)) for key, norms in groups.items()}

    def _module(self, parameter: str) -> str:
        owner = parameter.rpartition(".")[0] or parameter
        if self._depth is not None:
            return ".".join(owner.split(".")[: self._depth]) or "all"
        block = _BLOCK.match(parameter)
        return block[0] if block else owner
