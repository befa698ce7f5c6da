"""Hooks into a run."""

from typing import TYPE_CHECKING, Any

from truestep.distributed.shards import TensorOrShards

if TYPE_CHECKING:
    from truestep.trainer import Trainer


class Callback:
    """Override the hooks that you need. They run on every rank, in the order given."""

    passive = False
    """Set by a callback that neither touches `.grad` nor asks for a stop or a save from a step's
    hooks. The trainer then skips normalising the gradients early, and a collective a step."""

    def setup(self, trainer: "Trainer") -> None:
        """Before a checkpoint is loaded. Allocate here any state that is to be loaded."""

    def teardown(self, trainer: "Trainer") -> None:
        """Runs whenever `fit` ends. After an error, it may run on only some of the ranks."""

    def on_fit_start(self, trainer: "Trainer") -> None:
        """After any checkpoint is loaded."""

    def on_fit_end(self, trainer: "Trainer") -> None:
        """After the last save and the test, unless a signal or an error ended the run."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Before an epoch's first step. Not repeated on a resume in mid-epoch."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """After an epoch's last step, before its validation."""

    def on_step_start(self, trainer: "Trainer") -> None: ...

    def on_step_end(self, trainer: "Trainer") -> None:
        """`trainer.step` now counts this step."""

    def on_backward_start(self, trainer: "Trainer") -> None:
        """Before the forward and backward passes over all of a step's micro-batches."""

    def on_backward_end(self, trainer: "Trainer") -> None:
        """`.grad` is the whole batch's gradient, unclipped, and may be changed."""

    def on_update_start(self, trainer: "Trainer") -> None:
        """The gradient's norm has been taken. Clipping is part of the update."""

    def on_update_end(self, trainer: "Trainer") -> None: ...

    def on_validation_start(self, trainer: "Trainer") -> None: ...

    def on_validation_end(self, trainer: "Trainer") -> None:
        """`trainer.metrics` and `trainer.score` hold the results."""

    def on_save_start(self, trainer: "Trainer") -> None: ...

    def on_save_end(self, trainer: "Trainer") -> None:
        """The state has been copied. Writing goes on in the background."""

    def on_load_start(self, trainer: "Trainer") -> None: ...

    def on_load_end(self, trainer: "Trainer") -> None: ...

    def final_weights(self, trainer: "Trainer") -> dict[str, TensorOrShards] | None:
        """Weights to validate, test and export in place of the live ones."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors to save with the run. Rank 0's are kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
