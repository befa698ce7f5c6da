"""What a checkpoint holds, and what happens when it meets a changed script."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Literal

from torch import is_tensor

from truestep.callbacks.base import Hooks
from truestep.checkpoint.load import Checkpoint, exported, open_checkpoint, read_tensors
from truestep.checkpoint.serialization import check_storable
from truestep.config import InitConfig
from truestep.data.batches import Batch, Position
from truestep.data.build import StepLoader
from truestep.errors import UsageError
from truestep.evaluation.evaluator import Validator
from truestep.guards import check_replicas
from truestep.metrics.accumulator import Window
from truestep.metrics.logger import Journal
from truestep.metrics.redaction import flatten, redact
from truestep.optim.lr_schedulers import LRSchedulers
from truestep.optim.optimizers import EXAMPLE
from truestep.parallel import state_dict
from truestep.parallel.base import Engine
from truestep.step import Step
from truestep.utils.credentials import scrub
from truestep.utils.messages import say

Change = tuple[str, Any, Any]
"""A setting's name, its saved value and its new one."""

_ORDER = "It decides the order of the samples, so some would be repeated and some missed."
_SCORES = "The saved scores could not be compared with the new ones."
_IGNORED = ("trainer.run_dir", "trainer.init_from")
_NEW_RUN = "or start a new run_dir with init_from set to this one"


class State:
    """Everything that the rest of a run depends on."""

    def __init__(
        self,
        engine: Engine,
        feed: StepLoader | None,
        hooks: Hooks,
        validator: Validator,
        scheduler: Any,
    ) -> None:
        self.engine, self._feed, self.hooks, self.validator = engine, feed, hooks, validator
        self._config = config = engine.config
        self._scheduler = scheduler
        self.scoring = validator.scoring
        self.journal = Journal(config, engine.world, engine.device)
        self.window = Window(engine.world, config.clip_norm)
        self.step = 0
        self._inherited_steps = 0
        self.position = Position()
        self.score: float | None = None
        """Of this step's weights, if they have been validated."""
        self.unsaved = False
        self.requests: set[str] = set()
        self._holds_loaded_weights = False
        self._trainable_as_built = self._trainable()
        self._drift_every = config.guard.drift_every if engine.world.size > 1 else None

    @property
    def feed(self) -> StepLoader:
        if self._feed is None:
            raise UsageError("The trainer has no train_data.")
        return self._feed

    @cached_property
    def stepper(self) -> Step:
        return Step(self.engine, self.feed, self.hooks)

    @cached_property
    def schedule(self) -> LRSchedulers:
        """Built once the position is known, on which the number of steps to come depends."""
        total = self.total_steps
        schedule = LRSchedulers(
            self.engine.optimizers,
            self.engine.parameters(),
            self.engine.scheduler(self._scheduler),
            total and total + self._inherited_steps,
        )
        self.validator.check(schedule.plateaus)
        return schedule

    @property
    def total_steps(self) -> int | None:
        epochs = self._config.max_epochs
        by_epochs = epochs and self.feed.total_steps(epochs, self.step, self.position)
        return min((steps for steps in (self._config.max_steps, by_epochs) if steps), default=None)

    @property
    def finished(self) -> bool:
        return (
            self.step >= (self._config.max_steps or math.inf)
            or self.position.epoch >= (self._config.max_epochs or math.inf)
            or self.scoring.out_of_patience
        )

    @property
    def stopped(self) -> Literal["request", "patience"] | None:
        if self.scoring.out_of_patience:
            return "patience"
        return None if self.finished else "request"

    def check_drift(self, *, at_end: bool = False) -> None:
        every = self._drift_every
        if every is not None and (self.step % every == 0) != at_end:
            check_replicas(self.engine.weights(), self.engine.world, self.step)

    def fit_in_memory(self, feeds: Iterable[StepLoader]) -> None:
        """Give other data no larger micro-batches than training has been found to allow."""
        if self._config.micro_batch_size == "auto" and self._feed is not None:
            for feed in feeds:
                feed.micro_batch_size = min(feed.micro_batch_size, self._feed.micro_batch_size)

    def check_can_train(self) -> None:
        config = self._config
        self.feed  # noqa: B018 (refuses a trainer with no data)
        if not self.engine.optimizers:
            raise UsageError(f"The trainer has no optimizer. Give it {EXAMPLE}.")
        if not (config.max_steps or config.max_epochs or config.max_time or config.valid.patience):
            raise UsageError("The run would never end. Set max_steps or max_epochs.")
        self.validator.check([])

    def advance(self, data: Batch) -> list[Any]:
        """Count a step. Returns the learning rates that it used."""
        self.step += 1
        self.position, self.score, self.unsaved = data.position, None, True
        return self.schedule.step()

    def describe(self, rates: list[Any]) -> dict[str, Any]:
        """What a log line says besides the means of its steps."""
        values = {"train/lr": rates[0]}
        if len(rates) > 1 and len(set(map(id if is_tensor(rates[0]) else float, rates))) > 1:
            values |= {f"train/lr_{index}": rate for index, rate in enumerate(rates) if index}
        values["train/epoch"] = self.position.epoch
        if self.stepper.loss_scale:
            values["train/loss_scale"] = self.stepper.loss_scale.value
        return {name: value for name, value in values.items() if value is not None}

    def validated(self, names: list[str], *, counts: bool) -> None:
        """Note a validation's score, and if it `counts`, for patience and plateaus too."""
        self.validator.note_done(names, self.step)
        self.unsaved = True
        if (score := self.validator.score) is not None:
            self.score = None if math.isnan(score) else score
            if counts:
                self.scoring.note(score)
                self.schedule.step_on_score(score)

    def final_weights(self, given: Mapping[str, Any] | None = None) -> AbstractContextManager[None]:
        """Hold the weights that are to be scored: those given, a callback's, or the live ones."""
        if given is None and not self._holds_loaded_weights:
            given = self.hooks.final_weights()
        return nullcontext() if given is None else self.engine.using(given)

    def load(self, checkpoint: Checkpoint, source: str) -> None:
        """Put a checkpoint's exported weights in the model."""
        weights = exported(checkpoint)
        check_weights(self.engine, weights, scrub(source))
        self.engine.load_weights(weights)
        self._holds_loaded_weights = True

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Set up a new run."""
        if self.step:
            raise UsageError(
                f"This trainer has made {self.step} steps that were never saved, and may have "
                "stopped in the middle of one. Build the model and the trainer again."
            )
        if (init := self._config.init_from) is not None:
            self._start_from(init)
        check_storable(self.tree(settings, None))
        self._holds_loaded_weights = False

    def tree(self, settings: Mapping[str, Any], log: Any) -> dict[str, Any]:
        engine, stepper = self.engine, self.stepper
        trainable = self._trainable()
        tree = {
            "model": engine.weights(),
            "optimizer": engine.optimizer_state(),
            "schedule": self.schedule.state_dict(),
            "data": self.feed.state(self.position),
            "callbacks": {name: each.state_dict() for name, each in self.hooks.by_name.items()},
            "loop": {
                "settings": flatten(redact(settings)),
                "log": log,
                "metrics": self.journal.latest,
                "score": self.score,
                "window": self.window.state(),
                "validation": self.validator.state(),
                "skips": stepper.skips.state(),
                "loss_scale": stepper.loss_scale and stepper.loss_scale.state(),
                "frozen": {name: True for name, on in self._trainable_as_built.items() if not on},
                "toggled": dict(trainable.items() - self._trainable_as_built.items()),
            },
        }
        if (average := self.hooks.final_weights()) is not None:
            tree["average"] = average
        return tree

    def frozen(self) -> set[str]:
        return {name for name, trainable in self._trainable().items() if not trainable}

    def resume(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> list[Change]:
        """Continue from a checkpoint. Returns the changes that apply, and refuses the others."""
        tree, loop, stepper = checkpoint.tree, read_tensors(checkpoint.tree["loop"]), self.stepper
        changes = self._changed_settings(loop, flatten(redact(settings)))
        check_weights(
            self.engine, tree["model"], "the run's checkpoint", f" Restore it, {_NEW_RUN}."
        )
        if change := self.validator.change_since(loop["validation"]):
            raise UsageError(f"{change}. {_SCORES} Set it back, {_NEW_RUN}.")
        self.step = checkpoint.step
        self.position = self.feed.restore(read_tensors(tree["data"]))
        changes += self._restore_schedule(checkpoint)
        changes += self._restore_trainable(loop) + self.roll_back(checkpoint)
        self._holds_loaded_weights = self.unsaved = False
        self.journal.latest, self.score = loop["metrics"], loop["score"]
        self.window.restore(loop["window"])
        self.validator.restore(loop["validation"])
        stepper.skips.restore(loop["skips"])
        if stepper.loss_scale and loop["loss_scale"]:
            stepper.loss_scale.restore(loop["loss_scale"])
        return changes

    def roll_back(self, checkpoint: Checkpoint) -> list[Change]:
        """Load what has been learned: weights, optimizer state, and callbacks' state."""
        tree, callbacks = checkpoint.tree, self.hooks.by_name
        self.engine.load_weights(tree["model"])
        self.engine.load_optimizer_state(tree["optimizer"])
        for name, callback in callbacks.items():
            if tree["callbacks"].get(name):
                like = callback.state_dict()
                callback.load_state_dict(read_tensors(tree["callbacks"][name], like))
        saved = [name for name, state in tree["callbacks"].items() if state]
        now = [name for name, callback in callbacks.items() if callback.state_dict()]
        return [("the callbacks with state", saved, now)] if set(saved) != set(now) else []

    def _restore_schedule(self, checkpoint: Checkpoint) -> list[Change]:
        """A schedule that began in another run spans that run's steps and this one's."""
        saved = read_tensors(checkpoint.tree["schedule"])
        self._inherited_steps = saved["steps"] - self.step
        return self.schedule.load_state_dict(saved)

    def _start_from(self, init: InitConfig) -> None:
        checkpoint, source = (
            open_checkpoint(init.path, weights_only=not init.optimizer, world=self.engine.world),
            scrub(init.path),
        )
        if not init.optimizer:
            self.load(checkpoint, source)
        elif not checkpoint.resumable:
            raise UsageError(f"init_from.optimizer is set, but {source} holds weights alone.")
        else:
            check_weights(self.engine, checkpoint.tree["model"], source)
            for name, old, new in self._restore_schedule(checkpoint):
                say(f"Unlike in {source}, {name} is {new}, not {old}.")
            self.engine.load_weights(checkpoint.tree["model"])
            self.engine.load_optimizer_state(checkpoint.tree["optimizer"])
        say(f"Starting from the weights{' and optimizer state' * init.optimizer} of {source}.")

    def _changed_settings(self, loop: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
        saved = loop["settings"]
        refused = {"trainer.seed": _ORDER, "trainer.shuffle": _ORDER}
        if loop["validation"]["done_at"]:
            refused |= dict.fromkeys(["trainer.valid.score", "trainer.valid.mode"], _SCORES)
        changes = []
        for key in saved:  # a setting that a later release added is no change
            if key in now and saved[key] != now[key] and not key.startswith(_IGNORED):
                name = key.removeprefix("trainer.")
                if key in refused:
                    raise UsageError(
                        f"{name} was {saved[key]!r} when this run was saved, and is now "
                        f"{now[key]!r}. {refused[key]} Set it back, {_NEW_RUN}."
                    )
                changes.append((name, saved[key], now[key]))
        return changes

    def _trainable(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self.engine.parameters().items()}

    def _restore_trainable(self, loop: Mapping[str, Any]) -> list[Change]:
        """Repeat what callbacks froze or thawed during the run."""
        for name, parameter in self.engine.parameters().items():
            if name in loop["toggled"]:
                parameter.requires_grad_(loop["toggled"][name])
        built = self._trainable_as_built
        if moved := [name for name in built if built[name] == (name in loop["frozen"])]:
            others = f" (one of {len(moved)})" * (len(moved) > 1)
            return [(f"{moved[0]}.requires_grad{others}", not built[moved[0]], built[moved[0]])]
        return []


def check_weights(
    engine: Engine, given: Any, source: str, hint: str = "", *, partial: bool = False
) -> None:
    state_dict.check_weights(
        engine.model, engine.weights(), given, engine.world, source, hint, partial=partial
    )
