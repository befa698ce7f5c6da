"""A run's progress: its step count, position in the data and latest score."""

from dataclasses import dataclass, field

from truestep.data.batches import Batch, Position


@dataclass(slots=True)
class Progress:
    step: int = 0
    """Optimizer steps finished."""
    position: Position = field(default_factory=Position)
    """The position in the training data."""
    score: float | None = None
    """The validation score of this step's weights, if they have been validated."""
    unsaved: bool = False
    """Whether anything has happened since the last checkpoint."""

    @property
    def at_epoch_start(self) -> bool:
        return self.position.offset == 0

    def advance(self, batch: Batch) -> None:
        self.step += 1
        self.position = batch.position
        self.score = None
        self.unsaved = True
