"""The trainer and its loop. One step is in `step.py`, and the work around steps in `run.py`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from os import PathLike, fspath
from time import perf_counter
from typing import Any, Literal, Never

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, default_collate

from truestep.callbacks.base import Callback, Hooks
from truestep.callbacks.debugging import debug_callbacks
from truestep.checkpoint.load import open_checkpoint
from truestep.checkpoint.run_dir import RunDirectory
from truestep.config import Config
from truestep.data.batches import Batch
from truestep.data.build import StepLoader, build_loader
from truestep.data.from_dataloader import Collate, adopt_settings
from truestep.diagnostics.verify import Verdict, verify
from truestep.distributed.control import SAVE, STOP
from truestep.distributed.init import connect
from truestep.distributed.watchdog import Watchdog
from truestep.errors import UsageError, nearest
from truestep.evaluation import prediction
from truestep.evaluation.evaluator import Sets, Validator
from truestep.evaluation.validation import Scoring, named_sets
from truestep.losses.choose import choose_loss, missing_loss
from truestep.losses.contract import LossFunction
from truestep.losses.hugging_face import mixes_packed_samples
from truestep.optim.optimizers import OptimizerSource
from truestep.parallel.build import create_engine
from truestep.run import Run
from truestep.state import State, check_weights
from truestep.utils.messages import say
from truestep.utils.onednn import onednn_matmul

Predictor = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    step: int
    metrics: dict[str, float]
    """The latest value of each, such as `train/loss`, `valid/loss` and `test/loss`."""
    run_dir: str
    stopped: Literal["request", "patience"] | None = None
    """Why it ended before its limit, if it did."""


class Trainer:
    """Trains, evaluates and runs a model. With several ranks, all make every call.

    Args:
        loss: `loss(model, batch)`, returning a `Loss` or a mean over the samples. The default is
            a Hugging Face model's own.
        optimizer: A function of the model that returns one optimizer or several, or ready ones.
        scheduler: `scheduler(optimizer, total_steps)`, called for each optimizer.
        valid_data: Data, a `Validation`, or a dict of either by name.
        test_data: The same, scored once when `fit` ends.
        collate: Makes a batch from a list of samples.
        hyperparameters: Anything else to record in `config.yaml` and the trackers.
    """

    def __init__(
        self,
        model: nn.Module,
        train_data: Any = None,
        *,
        loss: LossFunction | None = None,
        optimizer: OptimizerSource | None = None,
        scheduler: Any = None,
        valid_data: Any = None,
        test_data: Any = None,
        collate: Collate | None = None,
        callbacks: Iterable[Callback] = (),
        config: Config | Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        **misplaced: Never,
    ) -> None:
        _refuse(misplaced)
        config = adopt_settings(train_data, Config.parse(config))
        self.ranks, self.device = connect(config.device)
        self._loss = choose_loss(loss, model, self.device)
        self._may_pack = not mixes_packed_samples(model)
        if getattr(collate, "pack", False) and not self._may_pack:
            say("This model may let packed samples see each other, so they are padded instead.")
        self.engine = create_engine(model, self._loss, config, self.ranks, self.device)
        self.engine.set_optimizers(optimizer)
        self.model, self.config = self.engine.model, self.engine.config
        self.hyperparameters = dict(hyperparameters or {})
        self.folder = RunDirectory(self.config.run_dir, self.ranks)

        self._train_data, self._collate = train_data, collate
        self.valid_data = named_sets(valid_data, "valid")
        self.test_data = named_sets(test_data, "test")
        for name in self.valid_data.keys() & self.test_data.keys():
            raise UsageError(f"{name!r} names both a validation set and a test set. Rename one.")
        self._tests = Sets(self.test_data, self.engine, self._open)
        self._state = State(
            self.engine,
            None if train_data is None else self._open(train_data, "train_data", training=True),
            Hooks([*callbacks, *debug_callbacks(self.config.debug)], self),
            Validator(self.valid_data, self.engine, self._open),
            scheduler,
        )
        self._run: Run | None = None

    def fit(self) -> Result:
        """Start the run, or resume it if `run_dir` holds one.

        Raises `Interrupted`, after saving, on a signal or at `max_time`.
        """
        state = self._state
        if self._loss is missing_loss:
            missing_loss()
        state.check_can_train()
        settings = {**self.hyperparameters, "trainer": self.config}
        self._run = run = Run(state, self._tests, self.folder, settings)
        with onednn_matmul(self.model, self.device), run.opened():
            if run.start_or_resume():
                self._train(run)
                run.close_with_a_save()
                run.finish()
        return Result(self.step, dict(self.metrics), self.folder.url, state.stopped)

    def _train(self, run: Run) -> None:
        state, validator, ballot = self._state, self._state.validator, run.ballot
        state.hooks("on_fit_start")
        state.journal.write_held(state.step)
        ballot.poll()
        if self.config.valid.at_start and not run.resumed:
            run.validate(list(validator.sets), scheduled=False)
        save_due = bool(self.config.guard.rollbacks) and not run.resumed
        steps = self._steps(run)

        while True:
            if validator.owed:
                run.validate(validator.owed, scheduled=True)
                save_due |= run.score_is_kept()
            if state.finished or ballot.stop:
                return
            save_due |= ballot.carried(SAVE)
            if save_due and not state.stepper.skips.may_roll_back:
                run.save()
                save_due = False

            data = self._step(run, steps)
            validator.note_due(state.step, data, ballot)
            save_due |= run.save_alarm.due(state.step, data, ballot.carried("checkpoint"))

    def _step(self, run: Run, steps: Iterator[Batch]) -> Batch:
        state, hooks, ballot = self._state, self._state.hooks, run.ballot
        began = perf_counter()
        data = next(steps)
        fetched = perf_counter()

        if hooks.before_passes:
            state.stepper.seed(state.step + 1)
        if state.position.offset == 0:
            hooks("on_epoch_start")
        hooks("on_step_start")
        outcome = state.stepper.run(data, state.step + 1)
        rates = state.advance(data)
        hooks("on_step_end")
        if data.ends_epoch:
            hooks("on_epoch_end")

        ballot.count()
        if hooks.steer_steps or (data.ends_epoch and hooks.steer_epochs):
            ballot.poll()  # or a request made after the step's collective would be a step late
        if run.log_alarm.due(state.step, data, ballot.carried("log")) or state.finished:
            outcome.closes_line = True
            state.journal.hold(state.describe(rates))
        outcome.values = state.journal.take()
        if state.window.add(outcome) or self.config.guard.rollbacks:
            run.review()
        state.check_drift()

        run.watchdog.heartbeat()
        run.checkpoints.check()
        state.journal.advance(state.step, fetched - began, perf_counter() - fetched)
        return data

    def _steps(self, run: Run) -> Iterator[Batch]:
        steps = self._state.feed.steps(self._state.position, self.step)
        if run.resumed:  # a stream may have to be replayed
            with run.watchdog.patient("finding its place in the data"):
                first = next(steps)
            yield first
        yield from steps

    # Besides training

    def evaluate(self, data: Any, weights: Mapping[str, Any] | None = None) -> dict[str, float]:
        """The mean loss and metrics of data or a `Validation`, the same on every rank.

        `weights` stand in for the model's own meanwhile. So does a weight average, by default.
        """
        if weights is not None:
            check_weights(self.engine, weights, "the given weights", partial=True)
        sets = Sets(named_sets(data, "evaluated"), self.engine, self._open)
        self._state.fit_in_memory(sets.feeds)
        with closing(sets), self._state.final_weights(weights):
            if isinstance(data, dict):
                return sets.measure(sets.sets, self._beat)
            return sets.evaluate("evaluated", self._beat)

    def rate(self, weights: Mapping[str, Any] | None = None) -> float:
        """The run's `valid.score` for the live weights or the given ones. Nothing is logged."""
        sets = [name for name in self.valid_data if name in self.scoring.sets]
        with self.engine.using(weights or {}):
            return self.scoring.of(self._state.validator.measure(sets, self._beat))

    def predict(
        self, data: Any, fn: Predictor | None = None, *, collate: Collate | None = None
    ) -> Any:
        """`fn(model, batch)` for all the data, joined in the data's order, on every rank."""
        return prediction.join(list(self.predict_batches(data, fn, collate=collate)))

    def predict_batches(
        self, data: Any, fn: Predictor | None = None, *, collate: Collate | None = None
    ) -> Iterator[Any]:
        """Like `predict`, but `batch_size` samples at a time, so that memory does not grow."""
        feed = self._open(data, "The data to predict", collate=collate, predicting=True)
        self._state.fit_in_memory([feed])
        with closing(feed), self._state.final_weights():
            for outputs in prediction.predict_steps(self.engine, feed, fn or prediction.forward):
                self._beat()
                yield outputs

    def load(
        self,
        path: str | PathLike[str] | None = None,
        which: Literal["newest", "best"] | int = "newest",
    ) -> None:
        """Put a saved run's weights in the model: by default, those of this trainer's run."""
        source = fspath(path or self.config.run_dir or self.folder.url)
        self._state.load(
            open_checkpoint(source, which, weights_only=True, world=self.ranks), source
        )

    def verify(self, *, strict: bool = True) -> Verdict:
        """Check that the configured split gives the whole batch's gradient on the first step.

        If it does not, raise an error that says what is likely at fault, or without `strict`
        return it. Nothing is changed or saved.
        """
        data = self._state.feed and self._train_data
        verdict = verify(self.engine, data, self._collate, self._may_pack)
        if strict and not verdict.ok:
            raise UsageError(str(verdict))
        return verdict

    def _beat(self) -> None:
        if self._run:
            self._run.watchdog.heartbeat()

    def _open(
        self,
        data: Any,
        name: str,
        *,
        collate: Collate | None = None,
        training: bool = False,
        predicting: bool = False,
    ) -> StepLoader:
        has_own = isinstance(data, DataLoader) and data.collate_fn is not default_collate
        engine, has_own = self.engine, has_own and not training
        return build_loader(
            data,
            collate or (None if has_own else self._collate),
            self.config,
            engine.data,
            self.device,
            training=training,
            name=name,
            may_pack=self._may_pack and not predicting,
            min_micro_batches=engine.min_micro_batches if training else 1,
        )

    # For callbacks

    def request_stop(self) -> None:
        """From any rank: finish this step, validate, save, and return from `fit`."""
        self._state.requests.add(STOP)

    def request_save(self) -> None:
        """From any rank: save after this step."""
        self._state.requests.add(SAVE)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log numbers, scalar tensors, `Text`, `Image` or `Table` at this step, from rank 0."""
        self._state.journal.hold(values)

    @property
    def step(self) -> int:
        """Optimizer steps finished."""
        return self._state.step

    @property
    def epoch(self) -> int:
        """Epochs finished."""
        return self._state.position.epoch

    @property
    def total_steps(self) -> int | None:
        return self._state.total_steps

    @property
    def metrics(self) -> dict[str, float]:
        """The latest logged value of each."""
        return self._state.journal.latest

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.engine.optimizers

    @property
    def score(self) -> float | None:
        """Of the latest validation, if its sets give one."""
        return self._state.validator.score

    @property
    def scoring(self) -> Scoring:
        return self._state.scoring

    @property
    def scheduled(self) -> bool:
        """False during an extra validation, which must not change the course of the run."""
        return self._state.validator.scheduled

    @property
    def watchdog(self) -> Watchdog:
        """`with trainer.watchdog.patient("why"):` allows a hook any time."""
        if self._run is None:
            raise UsageError("There is a watchdog only during fit().")
        return self._run.watchdog


def _refuse(arguments: Mapping[str, object]) -> None:
    for name in arguments:
        known = list(inspect.signature(Trainer).parameters)[:-1]
        in_config = f"Write config=ts.Config({name}=...)."
        cure = in_config if name in Config.model_fields else nearest(name, known)
        raise UsageError(f"The trainer has no argument {name!r}. {cure}")
