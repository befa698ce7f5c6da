"""What a run does around its steps: starting, reviewing, validating, saving and finishing."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from truestep.cadence import Trigger
from truestep.checkpoint.load import read_tensors
from truestep.checkpoint.manager import CheckpointManager
from truestep.checkpoint.run_dir import RunDirectory
from truestep.diagnostics.summary import introduce
from truestep.distributed.control import SAVE, TIME_LIMIT, Ballot
from truestep.distributed.signals import StopSignals
from truestep.distributed.watchdog import Watchdog
from truestep.errors import Interrupted
from truestep.evaluation.evaluator import Sets
from truestep.metrics.accumulator import Reading
from truestep.metrics.trackers.base import Status
from truestep.state import State
from truestep.utils.credentials import scrub
from truestep.utils.messages import say, warn
from truestep.utils.modules import enter_training_mode

_SAMPLES_SHOWN = 64


class _Abandoned(Exception):
    """A signal came in the middle of a validation."""


class Run:
    """One call of `fit`. All ranks call each method together."""

    def __init__(self, state: State, tests: Sets, folder: RunDirectory, settings: Any) -> None:
        self._state, self._tests, self._folder = state, tests, folder
        self._settings: Mapping[str, Any] = settings
        self._config, self._world = state.engine.config, state.engine.world
        self._journal, self._hooks, self._validator = state.journal, state.hooks, state.validator
        self._name = scrub(folder.url)
        self._signals = StopSignals()
        stall = self._config.guard.stall
        self.watchdog = Watchdog(self._world, stall.amount if stall else None)
        self.resumed = False
        self._status: Status = "failed"

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder, the signals, the writer, the loaders' workers and the watchdog."""
        retention = self._config.checkpoint
        if self._config.valid.load_best and not retention.keep_best:
            retention = retention.model_copy(update={"keep_best": 1})
        with ExitStack() as stack:
            stack.enter_context(self._signals)
            stack.enter_context(self._folder)
            self._journal.open(self._folder.local, self._name.rstrip("/").rpartition("/")[2])
            stack.callback(lambda: self._journal.close(self._status))
            self.checkpoints = CheckpointManager(self._folder, retention, self._world)
            for each in (self.checkpoints, self._state.feed, self._validator, self._tests):
                stack.enter_context(closing(each))
            stack.enter_context(self.watchdog)
            stack.callback(self._hooks, "teardown")
            self._hooks("setup")
            yield

    def start_or_resume(self) -> bool:
        """Returns whether there is anything left to do."""
        state, journal = self._state, self._journal
        with self.watchdog.patient("loading"):
            checkpoint, changes, mark = self.checkpoints.latest(), [], None
            if checkpoint is None:
                state.begin(self._settings)
            else:
                self._hooks("on_load_start")
                changes = state.resume(checkpoint, self._settings)
                mark = read_tensors(checkpoint.tree["loop"]["log"])
                self._hooks("on_load_end")
            self.resumed = checkpoint is not None
            if self._already_finished():
                return False
            enter_training_mode(state.engine.model)
            say(introduce(state))
            say(f"Run: {self._name}" + f", resumed at step {state.step:,}" * self.resumed)
            journal.start(self._settings, state.step, state.total_steps, mark)
            self._world.run_on_rank0(
                self._folder.push
            )  # so that a tracker's run outlives an early kill
        if journal.timings.flops_per_target is None:
            journal.timings.flops_per_target = getattr(state.engine.model, "flops_per_target", None)
        journal.event("resume" if self.resumed else "start", state.step, ranks=self._world.size)
        for name, old, new in changes:
            say(f"From step {state.step:,} on, {name} is {new}. It was {old}.")
            journal.event("change", state.step, setting=name, old=old, new=new)
        self._set_alarms()
        return True

    def _already_finished(self) -> bool:
        state = self._state
        if not state.finished or self._validator.behind(state.step):
            return False
        if (summary := self._journal.summary_at(state.step)) is None:
            return False
        limit = "valid.patience" if state.scoring.out_of_patience else "max_steps or max_epochs"
        say(f"{self._name} already finished at step {state.step:,}. To go on, raise {limit}.")
        self._load_best()
        self._journal.latest = summary
        return True

    def _set_alarms(self) -> None:
        config, stepper = self._config, self._state.stepper
        self.log_alarm = Trigger(config.log.every)
        self.save_alarm = Trigger(config.checkpoint.every, config.checkpoint.after)
        alarms = {"log": self.log_alarm, "checkpoint": self.save_alarm}
        alarms |= {TIME_LIMIT: Trigger(config.max_time)} if config.max_time else {}
        alarms |= self._validator.start_alarms()
        self.ballot = Ballot(self._world, self._signals, self._state.requests, alarms)
        stepper.ballot, self._state.engine.before_write = (
            self.ballot,
            self.checkpoints.wait_for_staging,
        )

    def review(self) -> None:
        """Read the steps made so far from the device, log them, and act on skipped ones."""
        for reading in self._state.window.read():
            self._journal.record(reading)
            if reason := self._state.stepper.skips.note(reading):
                self._skipped(reading, reason)

    def _skipped(self, reading: Reading, reason: str) -> None:
        skips, step = self._state.stepper.skips, reading.outcome.step
        samples = [int(index) for index in reading.outcome.indices]
        shown = ", ".join(map(str, samples[:_SAMPLES_SHOWN]))
        more = " and more, listed in events.jsonl" * (len(samples) > _SAMPLES_SHOWN)
        warn(f"The update of step {step} was skipped: {reason}. Samples: {shown}{more}.")
        self._journal.event("skip", step, reason=reason, samples=samples)
        if not skips.too_many:
            return
        skips.spend_rollback(step, reason)
        with self.watchdog.patient("rolling back"):
            self.checkpoints.wait()
            checkpoint = self.checkpoints.latest()
            assert checkpoint is not None, "a run that may roll back saves at its start"
            self._state.roll_back(checkpoint)
        warn(f"Back at the weights of step {checkpoint.step}, past the data up to step {step}.")
        self._journal.event("rollback", step, to=checkpoint.step)
        self._state.requests.add(SAVE)

    def validate(self, names: list[str], *, scheduled: bool) -> None:
        """Only a scheduled validation may change the course of the run."""
        state, validator, journal = self._state, self._validator, self._journal
        if not names or self.ballot.exit_code:
            return
        self.review()
        with journal.phase("validation", "validating"):
            validator.scheduled, validator.score = scheduled, None
            self._hooks("on_validation_start")
            if (metrics := self._measure(names)) is None:
                return
            journal.remember(metrics)
            journal.hold(metrics)
            if scheduled or state.finished:
                state.validated(names, counts=scheduled)
            with self.watchdog.patient("validating"):
                self._hooks("on_validation_end")
            journal.write_held(state.step)
            self.ballot.poll()
            if scheduled:
                validator.rest(names, self.ballot)

    def _measure(self, names: list[str]) -> dict[str, float] | None:
        state, validator, metrics = self._state, self._validator, None
        state.fit_in_memory(validator.feeds)
        try:
            with state.final_weights():
                metrics = validator.measure(names, self._between_validation_steps)
            if state.scoring.sets.issubset(names):
                validator.score = state.scoring.of(metrics)
        except _Abandoned:
            return None
        except Exception:
            # Where all ranks are sure to be here, a slip in the validation costs no work.
            if state.unsaved and (self._world.size == 1 or metrics is not None):
                self.save()
            raise
        return metrics

    def _between_validation_steps(self) -> None:
        self.watchdog.heartbeat()
        self.ballot.poll()
        if self.ballot.exit_code:
            raise _Abandoned

    def score_is_kept(self) -> bool:
        score = self._state.score
        return score is not None and self.checkpoints.would_keep(score, self._state.scoring.mode)

    def save(self, mark: Any = None) -> None:
        """`mark` is where a resumed run's log goes on, if not at its present end."""
        state, journal = self._state, self._journal
        self.review()
        with journal.phase("saving", "saving"), self.watchdog.patient("saving"):
            self._hooks("on_save_start")
            journal.write_held(state.step)
            tree = state.tree(self._settings, mark or journal.mark())
            self.checkpoints.save(
                state.step, tree, score=state.score, mode=state.scoring.mode, frozen=state.frozen()
            )
            state.unsaved = False
            journal.event("save", state.step, score=state.score)
            self.save_alarm.restart()
            if self._hooks.may_write_before_update:
                self.checkpoints.wait_for_staging()
            self._hooks("on_save_end")
            journal.write_held(state.step)

    def close_with_a_save(self) -> None:
        """Validate and save the last step. Raises `Interrupted` if that is why it is the last."""
        state, journal, ballot = self._state, self._journal, self.ballot
        self.review()
        if not ballot.exit_code:
            state.check_drift(at_end=True)
        # A validation that an unbroken run would not make leaves the log when the run resumes.
        mark = None if state.finished else journal.mark()
        self.validate(self._validator.behind(state.step), scheduled=False)
        if state.unsaved:
            self.save(mark)
        with journal.phase("saving", "saving"), self.watchdog.patient("saving"):
            self.checkpoints.wait()
        ballot.poll()
        if ballot.exit_code:
            self._status = "stopped"
            journal.event("stop", state.step, reason=ballot.cause)
            say(f"Stopped by {ballot.cause} at step {state.step:,}. Run it again to resume.")
            raise Interrupted(ballot.exit_code, state.step)

    def finish(self) -> None:
        """Load the best weights, test, and write the summary."""
        state, journal = self._state, self._journal
        if state.stopped == "patience":
            say(f"Stopped early: no improvement in {state.scoring.stale} validations.")
        # The run is saved, so from here a signal may end the process as it would any other.
        self._signals.release()
        with journal.phase("validation", "testing"):
            self._load_best()
            if self._tests.sets:
                state.fit_in_memory(self._tests.feeds)
                with state.final_weights():
                    journal.hold(self._tests.measure(self._tests.sets, self.watchdog.heartbeat))
        with self.watchdog.patient("finishing"):
            journal.write_held(state.step)
            self._hooks("on_fit_end")
            journal.write_held(state.step)
            journal.event("finish" if state.finished else "stop", state.step, reason=state.stopped)
            journal.summarise(state.step)
        self._status = "finished" if state.finished else "stopped"

    def _load_best(self) -> None:
        state, score = self._state, self._validator.score
        if not self._config.valid.load_best:
            return
        with self.watchdog.patient("loading"):
            best = self.checkpoints.best()
            if best is None or state.scoring.better(
                math.nan if score is None else score, best.score
            ):
                return
            if best.step != state.step or "average" in best.tree:
                state.load(best, "the best checkpoint")
                say(f"Loaded the best weights, those of step {best.step:,}.")
        saved, sets = read_tensors(best.tree["loop"]["metrics"]), self._validator.sets
        self._journal.remember({name: x for name, x in saved.items() if name.split("/")[0] in sets})
        self._journal.remember({"best/step": best.step})
