"""Saving, resuming and rolling back, with the hooks and the log's events around each."""

from collections.abc import Callable, Mapping
from typing import Any

from truestep.checkpoint.load import read_tensors
from truestep.checkpoint.manager import CheckpointManager
from truestep.checkpoint.run_dir import RunDirectory
from truestep.config import Config
from truestep.diagnostics.summary import describe_run
from truestep.distributed.control import EXIT_CODES, SAVE
from truestep.distributed.group import Group
from truestep.errors import Interrupted
from truestep.parallel.state_dict import frozen_names
from truestep.state.changes import Change
from truestep.state.training_state import TrainingState
from truestep.utils.messages import say, warn


def create_manager(run_dir: RunDirectory, config: Config, world: Group) -> CheckpointManager:
    retention = config.checkpoint
    if config.valid.load_best and not retention.keep_best:
        retention = retention.model_copy(update={"keep_best": 1})
    return CheckpointManager(run_dir, retention, world)


class Checkpointer:
    def __init__(self, manager: CheckpointManager, state: TrainingState, run_name: str) -> None:
        self._manager, self._state, self._run_name = manager, state, run_name
        self._progress, self._logger = state.progress, state.logger
        self._callbacks, self._control = state.callbacks, state.train_step.control
        self._settings: Mapping[str, Any] = {}
        self._resumed = False
        self._log_position: Any = None

    def resume_or_initialize(
        self, settings: Mapping[str, Any], fixed: list[str]
    ) -> tuple[bool, list[Change]]:
        """Returns whether there was a checkpoint, and what the script has changed since."""
        self._state.module_state.start_training()
        checkpoint = self._manager.latest()
        self._settings, self._resumed, self._log_position = settings, checkpoint is not None, None
        if checkpoint is None:
            self._state.initialize(settings)
            return False, []
        self._callbacks.run("on_load_start")
        changes = self._state.resume(checkpoint, settings, fixed)
        self._log_position = read_tensors(checkpoint.tree["loop"]["log"])
        self._callbacks.run("on_load_end")
        return True, changes

    def start_log(self, changes: list[Change]) -> None:
        """Describe the run, and cut its log back to the checkpoint that it resumes from."""
        state, logger, step = self._state, self._logger, self._progress.step
        say(describe_run(state.engine, state.config, state.loader, state.total_steps))
        if self._resumed:
            say(f"Run: {self._run_name}, resumed at step {step:,}")
        else:
            say(f"Run: {self._run_name}")
        logger.start(self._settings, step, state.total_steps, self._log_position)
        if logger.throughput.flops_per_target is None:
            logger.throughput.flops_per_target = getattr(
                state.engine.model, "flops_per_target", None
            )
        logger.event(
            "resume" if self._resumed else "start", step, ranks=state.engine.dims.world.size
        )
        for name, old, new, _ in changes:
            say(f"From step {step:,} on, {name} is {new}. It was {old}.")
            logger.event("change", step, setting=name, old=old, new=new)
        self._control.start_timers()

    def is_among_best(self) -> bool:
        """Whether a checkpoint of this step would be kept for its score."""
        score, mode = self._progress.score, self._state.validator.early_stopping.mode
        return score is not None and self._manager.would_keep(score, mode)

    def may_save(self, *, periodic: bool) -> bool:
        """A save is put off while a rollback may need the checkpoint that it would replace.

        A periodic save is also put off while the object store does not answer.
        """
        if self._state.train_step.skip_policy.may_roll_back:
            return False
        return not periodic or self._manager.ready()

    def save(self, flush_metrics: Callable[[], None], log_position: Any = None) -> None:
        """Copy the state, and write it in the background.

        `log_position` is where a resumed run's log continues, if not at its present end.
        """
        state, progress, logger = self._state, self._progress, self._logger
        flush_metrics()
        with logger.phase("saving", "saving"):
            self._callbacks.run("on_save_start")
            flush_metrics()
            self._manager.save(
                progress.step,
                state.state_dict(self._settings, log_position or logger.position()),
                score=progress.score,
                mode=state.validator.early_stopping.mode,
                frozen=frozen_names(state.engine.model),
            )
            progress.unsaved = False
            logger.event("save", progress.step, score=progress.score)
            self._control.restart_timer("checkpoint")
            # The engine waits for the copy before an update. Other code must not write sooner.
            if self._callbacks.may_write_weights or state.module_state.step_changes_params:
                self._manager.wait_for_staging()
            self._callbacks.run("on_save_end")
            flush_metrics()

    def wait_and_raise_if_interrupted(self) -> None:
        """Wait until the last save is committed."""
        with self._logger.phase("saving", "saving"):
            self._manager.wait()
        self._control.sync()
        if cause := self._control.interrupted_by:
            step = self._progress.step
            self._logger.status = "stopped"
            self._logger.event("stop", step, reason=cause)
            say(f"Stopped by {cause} at step {step:,}. Run it again to resume.")
            raise Interrupted(EXIT_CODES[cause], step)

    def roll_back(self) -> None:
        """Go back to the last checkpoint's weights, but keep the present place in the data."""
        checkpoint, step = self._manager.latest(), self._progress.step
        assert checkpoint is not None, "a run that may roll back saves at its start"
        self._state.train_step.skip_policy.on_rollback()
        self._state.load_learned_state(checkpoint)
        warn(f"Back at the weights of step {checkpoint.step}, past the data up to step {step}.")
        self._logger.event("rollback", step, to=checkpoint.step)
        self._control.request(SAVE)
