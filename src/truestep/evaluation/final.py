"""The end of a run: loading the best weights, scoring the test sets, and the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from truestep.checkpoint.load import read_tensors
from truestep.checkpoint.manager import CheckpointManager
from truestep.evaluation.loop import EvalSets
from truestep.state.changes import Change, check_nothing_to_apply
from truestep.utils.messages import say

if TYPE_CHECKING:
    from truestep.state.training_state import TrainingState


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    step: int
    metrics: dict[str, float]
    """The latest value of each, such as `train/loss`, `valid/loss` and `test/loss`."""
    run_dir: str
    stopped: Literal["request", "patience"] | None = None
    """Why it ended before its limit, if it did."""


class FinalEvaluation:
    def __init__(
        self, test_sets: EvalSets, state: "TrainingState", manager: CheckpointManager, run_dir: str
    ) -> None:
        self.test_sets = test_sets
        self._state, self._manager, self._run_dir = state, manager, run_dir
        self._logger, self._early_stopping = state.logger, state.validator.early_stopping

    def is_already_done(self, changes: list[Change]) -> bool:
        """Whether this is a finished run whose summary is still true, so that nothing is written.

        The test sets are scored again to find out. Raises if the weights are not the ones that
        the present settings would give.
        """
        state, step = self._state, self._state.progress.step
        if not state.finished:
            return False
        check_nothing_to_apply(changes, step, state.is_past_limit)
        summary = self._logger.read_summary(step)
        changed_evaluation = any(change.effect == "evaluation" for change in changes)
        if summary is None or changed_evaluation or state.validator.stale_sets():
            return False
        latest = dict(self._logger.latest)
        self._load_best()
        for name, value in self._test().items():
            if repr(float(value)) != repr(summary.get(name)):  # NaN equals NaN this way
                self._logger.latest = latest
                return False
        limit = (
            "valid.patience" if self._early_stopping.out_of_patience else "max_steps or max_epochs"
        )
        say(f"{self._run_dir} already finished at step {step:,}. To go on, raise {limit}.")
        self._logger.latest = summary
        return True

    def run(self, flush_metrics: Callable[[], None]) -> None:
        state, logger, result = self._state, self._logger, self.result()
        if result.stopped == "patience":
            count = self._early_stopping.without_improvement
            say(f"Stopped early: no improvement in {count} validations.")
        # The run is saved, so from here a signal may end the process as it would any other.
        state.train_step.control.signals.release()
        with logger.phase("validation", "testing"):
            self._load_best()
            logger.log(self._test())
        flush_metrics()
        state.callbacks.run("on_fit_end")
        flush_metrics()
        logger.event("finish" if state.finished else "stop", result.step, reason=result.stopped)
        logger.write_summary(result.step)
        logger.status = "finished" if state.finished else "stopped"

    def result(self) -> Result:
        stopped: Literal["request", "patience"] | None = None
        if self._early_stopping.out_of_patience:
            stopped = "patience"
        elif not self._state.finished:
            stopped = "request"
        return Result(self._state.progress.step, dict(self._logger.latest), self._run_dir, stopped)

    def close(self) -> None:
        self.test_sets.close()

    def _test(self) -> dict[str, float]:
        if not self.test_sets.sets:
            return {}
        with self._state.module_state.preserved(), self._state.weights.final():
            return self.test_sets.evaluate()

    def _load_best(self) -> None:
        state, score = self._state, self._state.validator.score
        if not state.config.valid.load_best or (best := self._manager.best()) is None:
            return
        if self._early_stopping.is_better(math.nan if score is None else score, best.score):
            return
        if best.step != state.progress.step or "average" in best.tree:
            state.weights.load(best, "the best checkpoint")
            say(f"Loaded the best weights, those of step {best.step:,}.")
        saved, sets = read_tensors(best.tree["loop"]["metrics"]), state.validator.data.sets
        self._logger.update_latest(
            {key: x for key, x in saved.items() if key.split("/")[0] in sets}
        )
        self._logger.update_latest({"best/step": best.step})
