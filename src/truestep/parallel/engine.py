"""What the trainer asks of an engine, which runs a model on one process or spread over many.

A step calls `forward_backward`, `reduce_gradients`, `optimizer_step` and `zero_grad`, in that
order. Every rank makes every call, so any method may communicate. The two implementations are in
`parallel/torch_engine.py` and `deepspeed/engine.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.data.batches import MicroBatch
from truestep.losses.contract import Loss, LossFunction, Number
from truestep.parallel.dims import ParallelDims

Params = Sequence[nn.Parameter]
SchedulerSource = Callable[[Optimizer, Any], Any]  # (optimizer, total_steps) -> scheduler


class Shard(NamedTuple):
    """This rank's part of a parameter and of its gradient, as plain tensors."""

    name: str
    weight: Tensor
    grad: Tensor | None
    """A writable view: only the values of a sparse gradient, or a real view of a complex one."""
    is_owner: bool
    """True on the one rank that counts these elements in a global norm."""


class Engine(Protocol):
    model: nn.Module
    dims: ParallelDims
    params: dict[str, nn.Parameter]
    """This rank's parameters, under the model's original names. A tied one appears once."""
    optimizers: list[Optimizer]
    grad_scale: Number
    """Divide the current gradients by this to get the mean loss's gradients. Each step sets it."""

    def forward(self, fn: Callable[[Any, Any], Any], micro_batches: list[MicroBatch]) -> list[Any]:
        """`fn(model, batch)` for each micro-batch, in the run's precision, with no backward pass.

        The results mean something only where `dims.contributes_loss` is true.
        """

    def forward_backward(
        self,
        loss_fn: LossFunction,
        micro_batches: list[MicroBatch],
        params: Params,
        scale: Callable[[Loss], Number],
    ) -> list[Loss]:
        """Accumulate the gradient of each micro-batch's `loss.total * scale(loss)`.

        Returns the detached losses that this rank contributes. A padding micro-batch has none.
        """

    def reduce_gradients(self, params: Params, scalars: Tensor) -> Tensor:
        """Finish summing the gradients over the ranks, and return `scalars` summed over them all.

        Not called when the run has only one rank.
        """

    def local_shards(self, params: Params) -> list[Shard]:
        """This rank's part of each parameter and of its gradient."""

    def optimizer_step(
        self,
        optimizers: Sequence[Optimizer],
        grad_scale: Number,
        found_inf: Tensor,
        closure: Callable[[], Tensor],  # recomputes the loss and gradient, for L-BFGS
    ) -> None:
        """Step on the gradients divided by `grad_scale`, unless `found_inf` is 1."""

    def zero_grad(self, params: Params) -> None:
        """Free the gradients. This call ends every step, even a skipped one."""

    def state_dict(self, *, optimizer: bool = True) -> dict[str, Any]:
        """Live views of this rank's state, under `"model"` and `"optimizer"`."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load `"model"`, which may name only some of the weights, and `"optimizer"` if given."""

    def norms(self, kind: Literal["weights", "gradients"]) -> dict[str, Tensor]:
        """Each parameter's global norm. Gradients are those of the mean loss, before clipping."""
