"""Hooks into a run."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from truestep.distributed.shards import TensorOrShards
from truestep.errors import UsageError, nearest

if TYPE_CHECKING:
    from truestep.trainer import Trainer


class Callback:
    """Override the hooks that you need. They run on every rank, in the order given."""

    passive = False
    """Set by a callback that neither touches `.grad` nor asks for a stop or a save from a step's
    hooks. The trainer then need not divide the gradients early or poll the ranks for it."""

    def setup(self, trainer: "Trainer") -> None:
        """Before a checkpoint is loaded: allocate the state that it will fill."""

    def teardown(self, trainer: "Trainer") -> None:
        """However `fit` ends, also by a signal or an error, and then perhaps on one rank alone."""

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


_IN_A_STEP = ("on_step", "on_backward", "on_update")
_HOOKS = ["setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_"))]


class Hooks:
    """The callbacks of one trainer. Only the hooks that they override are ever called."""

    def __init__(self, callbacks: Iterable[Callback], trainer: "Trainer") -> None:
        self._trainer = trainer
        self.by_name: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            _check(callback)
            kind = type(callback).__name__
            seen[kind] += 1
            self.by_name[kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"] = callback
        self._used = {
            hook: [each for each in self.by_name.values() if _overrides(each, hook)]
            for hook in _HOOKS
        }
        self.before_passes = self._any("on_epoch_start", "on_step_start", "on_backward_start")
        self.see_gradients = self._any("on_backward_end", "on_update_start")
        self.interrupt_steps = bool(self._used["on_backward_end"] or self._used["on_update_start"])
        self.steer_steps = self._any(*(hook for hook in _HOOKS if hook.startswith(_IN_A_STEP)))
        early = self.before_passes or self.see_gradients
        self.may_write_before_update = early or self._any("on_save_end")
        self.steer_epochs = self._any("on_epoch_end")

    def __call__(self, hook: str) -> None:
        for callback in self._used[hook]:
            getattr(callback, hook)(self._trainer)

    def _any(self, *hooks: str) -> bool:
        return any(not each.passive for hook in hooks for each in self._used[hook])

    def final_weights(self) -> dict[str, TensorOrShards] | None:
        offers = (each.final_weights(self._trainer) for each in self.by_name.values())
        return next((weights for weights in offers if weights is not None), None)


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _check(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise UsageError(f"A callback must be an instance of ts.Callback, not {callback!r:.80}.")
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
            raise UsageError(
                f"{type(callback).__name__}.{name} is not a hook, so it would never run. "
                + nearest(name, _HOOKS)
            )
