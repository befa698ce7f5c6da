"""A run's validation sets: which are due, and what they score."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from truestep.cadence import Cadence, Trigger
from truestep.data.batches import Batch
from truestep.data.build import StepLoader
from truestep.data.fingerprint import difference
from truestep.distributed.control import Ballot
from truestep.errors import UsageError
from truestep.evaluation.loop import evaluate
from truestep.evaluation.validation import Scoring, Validation
from truestep.parallel.base import Engine


class Sets:
    """Named data sets, each with a feed whose workers last from one evaluation to the next."""

    def __init__(
        self,
        sets: Mapping[str, Validation],
        engine: Engine,
        build_loader: Callable[..., StepLoader],
    ) -> None:
        self.sets = dict(sets)
        self._engine = engine
        self._feeds = {
            name: build_loader(each.data, f"The {name} set", collate=each.collate)
            for name, each in sets.items()
        }

    def evaluate(self, name: str, between_steps: Callable[[], None]) -> dict[str, float]:
        each = self.sets[name]
        return evaluate(
            self._engine,
            self._feeds[name],
            each.loss or self._engine.loss,
            metrics=each.metrics,
            max_batches=each.max_batches,
            between_steps=between_steps,
        )

    def measure(self, names: Iterable[str], between_steps: Callable[[], None]) -> dict[str, float]:
        """Each set's metrics, under `set/metric`."""
        return {
            f"{name}/{metric}": value
            for name in names
            for metric, value in self.evaluate(name, between_steps).items()
        }

    @property
    def feeds(self) -> Iterable[StepLoader]:
        return self._feeds.values()

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()


class Validator(Sets):
    def __init__(
        self,
        sets: Mapping[str, Validation],
        engine: Engine,
        build_loader: Callable[..., StepLoader],
    ) -> None:
        super().__init__(sets, engine, build_loader)
        config = engine.config
        self._cadences = {
            name: Cadence.parse(each.every or config.valid.every) for name, each in sets.items()
        }
        self.scoring = Scoring(config.valid, self._cadences)
        self.score: float | None = None
        """Of the latest validation."""
        self.scheduled = True
        """Whether that one came by its cadence."""
        self.owed: list[str] = []
        """The sets that are due. If a signal cuts them short, the resumed run begins with them."""
        self.done_at: dict[str, int] = {}
        self._alarms: dict[str, Trigger] = {}
        needs_score = {
            "valid.patience": config.valid.patience,
            "valid.load_best": config.valid.load_best,
            "valid.at_start": config.valid.at_start,
            "checkpoint.keep_best": config.checkpoint.keep_best,
            "checkpoint.only_improved": config.checkpoint.only_improved,
        }
        self._needs_sets = [name for name, value in needs_score.items() if value]

    def check(self, plateaus: list[Any]) -> None:
        """Refuse a run that waits for a score that will never come, or misreads it."""
        needs = self._needs_sets + ["ReduceLROnPlateau"] * len(plateaus)
        if needs and not self.sets:
            raise UsageError(f"{needs[0]} needs a validation score. Give the trainer valid_data.")
        for plateau in plateaus:
            if plateau.mode != self.scoring.mode:
                raise UsageError(
                    f"ReduceLROnPlateau has mode={plateau.mode!r}, but it follows the score "
                    f"{', '.join(self.scoring.keys)}, whose mode is {self.scoring.mode!r}."
                )

    def start_alarms(self) -> dict[str, Trigger]:
        after = self._engine.config.valid.after
        self._alarms = {name: Trigger(every, after) for name, every in self._cadences.items()}
        return {f"validate {name}": alarm for name, alarm in self._alarms.items()}

    def note_due(self, step: int, data: Batch, ballot: Ballot) -> None:
        for name, alarm in self._alarms.items():
            rang = alarm.timed and ballot.carried(f"validate {name}")
            if alarm.due(step, data, rang):
                self.owed.append(name)

    def note_done(self, names: list[str], step: int) -> None:
        self.owed = [name for name in self.owed if name not in names]
        self.done_at |= dict.fromkeys(names, step)

    def rest(self, names: list[str], ballot: Ballot) -> None:
        """A full period of training follows, even if the clock rang during the validation."""
        for name in names:
            ballot.carried(f"validate {name}")
            self._alarms[name].restart()

    def behind(self, step: int) -> list[str]:
        """The sets that have not been evaluated on this step's weights."""
        return [name for name in self.sets if self.done_at.get(name) != step]

    def state(self) -> dict[str, Any]:
        progress = {"owed": self.owed, "done_at": self.done_at}
        return {**progress, "scoring": self.scoring.state(), "scored": self._scored()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed = [name for name in state["owed"] if name in self.sets]
        self.done_at = dict(state["done_at"])
        self.scoring.restore(state["scoring"])

    def change_since(self, state: Mapping[str, Any]) -> str | None:
        """Why the saved scores could not be compared with those to come, if they could not."""
        was, now = state["scored"], self._scored()
        if not state["done_at"] or not now:
            return None
        if was.keys() != now.keys():
            return f"The score was that of {', '.join(was)}, and is now that of {', '.join(now)}"
        for name in now:
            if was[name] and now[name] and (change := difference(was[name], now[name])):
                return f"The {name} set has changed: {change}"
        return None

    def _scored(self) -> dict[str, Any]:
        feeds = self._feeds.items()
        return {name: feed.fingerprint for name, feed in feeds if name in self.scoring.sets}
