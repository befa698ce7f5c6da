"""What a checkpoint holds, and how a run starts, resumes or rolls back from one."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from truestep.checkpoint.load import Checkpoint, open_checkpoint, read_tensors
from truestep.checkpoint.serialization import check_storable
from truestep.config import InitConfig
from truestep.errors import UsageError
from truestep.metrics.redaction import flatten, redact
from truestep.optim.lr_schedulers import LRSchedulers
from truestep.state.changes import NEW_RUN, SCORES, Change, changed_settings
from truestep.state.checksums import check_replicas
from truestep.utils.messages import say

if TYPE_CHECKING:
    from truestep.data.loader import StepLoader
    from truestep.evaluation.validator import Validator
    from truestep.step import TrainStep


class TrainingState:
    """Gathers the `state_dict` of each part of a run. Its keys are part of the stored format."""

    def __init__(self, train_step: "TrainStep", validator: "Validator", scheduler: Any) -> None:
        self.train_step, self.validator, self._scheduler_source = train_step, validator, scheduler
        self.config, self.engine = train_step.config, train_step.engine
        self.callbacks, self.module_state = train_step.callbacks, train_step.module_state
        self.progress, self.weights = validator.progress, validator.weights
        self.logger = validator.logger
        self._initially_trainable = self._trainable()
        self.schedulers = LRSchedulers(self.engine.optimizers, self.engine.params, None, None)
        """Replaced by the user's when the run starts, since the run's length is known only then."""

    @property
    def loader(self) -> "StepLoader":
        loader = self.train_step.split_check.loaders.train
        if loader is None:
            raise UsageError("The trainer has no train_data.")
        return loader

    @property
    def finished(self) -> bool:
        return (
            self.progress.step >= (self.config.max_steps or math.inf)
            or self.progress.position.epoch >= (self.config.max_epochs or math.inf)
            or self.validator.early_stopping.out_of_patience
        )

    @property
    def is_past_limit(self) -> bool:
        position = self.progress.position
        past_epochs = (position.epoch, position.offset) > (self.config.max_epochs or math.inf, 0)
        return past_epochs or self.progress.step > (self.config.max_steps or math.inf)

    def check_replicas(self, *, at_end: bool = False) -> None:
        """Every `guard.drift_every` steps and at the end, compare the ranks' weights."""
        every, world = self.config.guard.drift_every, self.engine.dims.world
        if every is None or world.size == 1:
            return
        is_due = self.progress.step % every == 0
        if at_end:
            is_due = not is_due  # unless this very step has been checked
        if is_due:
            check_replicas(self.weights.live(), world, self.progress.step)

    @property
    def total_steps(self) -> int | None:
        config, progress = self.config, self.progress
        by_epochs = self.loader.total_steps(config.max_epochs, progress.step, progress.position)
        return min((steps for steps in (config.max_steps, by_epochs) if steps), default=None)

    def initialize(self, settings: Mapping[str, Any]) -> None:
        """Set up a new run."""
        if self.progress.step:
            raise UsageError(
                f"This trainer has made {self.progress.step} steps that were never saved, and may "
                "have stopped in the middle of one. Build the model and the trainer again."
            )
        if self.config.init_from is not None:
            self._load_other_run(self.config.init_from)
        self._build_schedulers(earlier_steps=0)
        self.weights.loaded = False
        check_storable(self.state_dict(settings, None))

    def state_dict(self, settings: Mapping[str, Any], log_position: Any) -> dict[str, Any]:
        initial, scaler = self._initially_trainable, self.train_step.scaler
        state = {
            **self.engine.state_dict(),
            "modules": self.module_state.state_dict(),
            "schedule": self.schedulers.state_dict(),
            "data": self.loader.state_dict(self.progress.position),
            "callbacks": self.callbacks.state_dict(),
            "loop": {
                "settings": flatten(redact(settings)),
                "log": log_position,
                "metrics": self.logger.latest,
                "score": self.progress.score,
                "window": self.logger.accumulator.state_dict(),
                "validation": self.validator.state_dict(),
                "skips": self.train_step.skip_policy.state_dict(),
                "loss_scale": scaler and scaler.state_dict(),
                "frozen": {name: True for name, trainable in initial.items() if not trainable},
                "toggled": dict(self._trainable().items() - initial.items()),
                "dynamic_buffers": self.weights.dynamic_buffers.names(),
                "unfinished_hooks": self.callbacks.unfinished_state(),
            },
        }
        if (average := self.callbacks.final_weights()) is not None:
            state["average"] = average
        return state

    def resume(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], fixed: list[str]
    ) -> list[Change]:
        """Load a checkpoint. Returns what the script has changed, and raises if it cannot apply."""
        tree, loop, progress = checkpoint.tree, read_tensors(checkpoint.tree["loop"]), self.progress
        has_scores = bool(loop["validation"]["done_at"])
        changes = changed_settings(loop["settings"], flatten(redact(settings)), fixed, has_scores)
        if not self._has_batch_norm_over_ranks():  # the default has changed between releases
            changes = [each for each in changes if each.name != "parallel.sync_batch_norm"]
        hint = f" Restore it, {NEW_RUN}."
        self.weights.check(tree["model"], "the run's checkpoint", checkpoint, hint)
        if reason := self.validator.scores_incomparable(loop["validation"]):
            raise UsageError(f"{reason}. {SCORES} Set it back, {NEW_RUN}.")

        progress.position = self.loader.load_state_dict(read_tensors(tree["data"]))
        progress.step, progress.score, progress.unsaved = checkpoint.step, loop["score"], False
        changes += self._load_schedulers(checkpoint)
        changes += self._load_requires_grad(loop)
        self.load_learned_state(checkpoint)
        changes += self._changed_callbacks(tree["callbacks"])

        self.weights.loaded = False
        self.logger.latest = loop["metrics"]
        self.logger.accumulator.load_state_dict(loop["window"])
        self.validator.load_state_dict(loop["validation"])
        self.callbacks.load_unfinished_state(loop.get("unfinished_hooks"))
        self.train_step.skip_policy.load_state_dict(loop["skips"])
        if self.train_step.scaler and loop["loss_scale"]:
            self.train_step.scaler.load_state_dict(loop["loss_scale"])

        # Pipeline stages hold different parameters, so each may have found other changes.
        everyone = self.engine.dims.world.all_gather_object(changes)
        return list({change.name: change for theirs in everyone for change in theirs}.values())

    def load_learned_state(self, checkpoint: Checkpoint) -> None:
        """Load the weights, and the state of the optimizers, the modules and the callbacks."""
        tree = checkpoint.tree
        self.engine.load_state_dict({"model": tree["model"], "optimizer": tree["optimizer"]})
        self.module_state.load_state_dict(tree.get("modules", {}))
        self.callbacks.load_state_dict(tree["callbacks"])

    def _build_schedulers(self, earlier_steps: int) -> None:
        """`earlier_steps` were made by another run, whose schedule this one continues."""
        source, self._scheduler_source = self._scheduler_source, None
        if source is not None:
            total = self.total_steps and self.total_steps + earlier_steps
            self.schedulers = LRSchedulers(
                self.engine.optimizers, self.engine.params, source, total
            )
            self.validator.check(self.schedulers.plateaus)

    def _load_schedulers(self, checkpoint: Checkpoint) -> list[Change]:
        saved = read_tensors(checkpoint.tree["schedule"])
        self._build_schedulers(earlier_steps=saved["steps"] - self.progress.step)
        return [Change(*change) for change in self.schedulers.load_state_dict(saved)]

    def _load_other_run(self, init: InitConfig) -> None:
        world = self.engine.dims.world
        checkpoint = open_checkpoint(init.path, weights_only=not init.optimizer, world=world)
        if not init.optimizer:
            self.weights.load(checkpoint, init.path)
            say(f"Starting from the weights of {init.path}.")
            return
        if not checkpoint.resumable:
            raise UsageError(f"init_from.optimizer is set, but {init.path} holds weights alone.")
        tree = checkpoint.tree
        self.weights.check(tree["model"], init.path, checkpoint)
        for change in self._load_schedulers(checkpoint):
            say(f"Unlike in {init.path}, {change.name} is {change.new}, not {change.old}.")
        self.engine.load_state_dict({"model": tree["model"], "optimizer": tree["optimizer"]})
        say(f"Starting from the weights and optimizer state of {init.path}.")

    def _has_batch_norm_over_ranks(self) -> bool:
        modules = self.engine.model.modules()
        return self.engine.dims.batch.size > 1 and any(hasattr(x, "running_mean") for x in modules)

    def _trainable(self) -> dict[str, bool]:
        return {name: param.requires_grad for name, param in self.engine.params.items()}

    def _load_requires_grad(self, loop: Mapping[str, Any]) -> list[Change]:
        """Freeze and unfreeze what callbacks did during the run. Returns the script's changes."""
        for name, param in self.engine.params.items():
            if name in loop["toggled"]:
                param.requires_grad_(loop["toggled"][name])
        initial = self._initially_trainable
        changed = [name for name in initial if initial[name] != (name not in loop["frozen"])]
        if not changed:
            return []
        label = f"{changed[0]}.requires_grad"
        if len(changed) > 1:
            label += f" (one of {len(changed)})"
        return [Change(label, not initial[changed[0]], initial[changed[0]])]

    def _changed_callbacks(self, saved_state: Mapping[str, Any]) -> list[Change]:
        own = [name for name, state in self.callbacks.state_dict().items() if state]
        now = sorted(set().union(*self.engine.dims.world.all_gather_object(own)))
        saved = sorted(name for name, state in saved_state.items() if state)
        if saved == now:
            return []
        adds_average = any(map(self.callbacks.supplies_weights, set(own) - set(saved)))
        return [
            Change("the callbacks with state", saved, now, "weights" if adds_average else "none")
        ]
