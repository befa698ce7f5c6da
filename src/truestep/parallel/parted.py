"""What engines share whose ranks each keep other parts of the gradient and of the optimizers."""

from collections import Counter
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.distributed.group import Group
from truestep.optim import gradients
from truestep.optim.optimizers import OptimizerSource, OptimizerStepper, build_optimizers
from truestep.parallel.base import Engine


class Parted(Engine):
    recovers_from_out_of_memory = False

    def set_optimizers(self, source: OptimizerSource | None) -> None:
        """They are built on the whole model, so their groups are those of any other layout."""
        self.optimizers = [] if source is None else build_optimizers(source, self.model)
        self.keep_own_part()
        self._updaters = self.make_updaters()
        self._counted = list(self.parts().values())

    def keep_own_part(self) -> None:
        """Let go of what other ranks keep."""

    def make_updaters(self) -> list[OptimizerStepper]:
        return [OptimizerStepper(each, self.config.clip_value) for each in self.optimizers]

    def parts(self) -> dict[str, Tensor]:
        """By parameter, the elements that this rank counts, with their gradient in `grad`."""
        return dict(self.parameters())

    def sharers(self) -> Group:
        """The ranks whose parts make up the model once."""
        return Group()

    def gradient_norm(self) -> Tensor:
        self.gradients()  # coalesces the sparse ones
        held = [gradients.elements(part.grad) for part in self._counted if part.grad is not None]
        norm = (gradients.norm(held) if held else torch.zeros(())).to(self.device)
        sharers = self.sharers()
        if sharers.size == 1:
            return norm
        square = norm.float().square()
        dist.all_reduce(square, group=sharers.process_group)
        return square.sqrt_()

    def norms(self, kind: Literal["weights", "gradients"]) -> dict[str, Tensor]:
        parts = self.parts()
        held = {name: x.detach() if kind == "weights" else x.grad for name, x in parts.items()}
        own = {
            name: float(gradients.norm([gradients.elements(tensor)])) ** 2
            for name, tensor in held.items()
            if tensor is not None
        }
        squares: Counter[str] = Counter()
        for theirs in self.sharers().all_gather_object(own):
            squares.update(theirs)
        divisor = 1.0 if kind == "weights" else self.divisor
        return {
            name: torch.tensor(square**0.5, device=self.device) / divisor
            for name, square in squares.items()
        }
