"""What a recipe is: a function from a checked config file to a trainer.

    class MySpec(Spec):
        model: MyModelSettings
        data: MyDataSettings

    def build(spec: MySpec) -> Job:
        return Job(spec.make_trainer(model, train_data, loss=loss), predict=..., export=...)

The annotation tells the command line how to check the file before any rank starts. Without
one, `model` and `data` take any keys. A recipe may also return a bare `ts.Trainer`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr

import truestep as ts
from truestep.errors import nearest
from truestep.recipes.optimizers import OptimizerSettings


def anchored(name: str) -> str:
    """A local path made absolute, so that a saved run works from any directory."""
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name


Source = Annotated[str, Field(min_length=1), AfterValidator(anchored)]
"""A file or a folder, or else a name on the Hugging Face hub."""
Files = Annotated[
    list[Source],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]
"""One source or a list of them. Always a list once checked."""


class Section(dict[str, Any]):
    """A section that the recipe did not declare: a dict whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the config has no setting {key!r}. {nearest(key, self)}")
        return self[key]


OpenSection = Annotated[dict[str, Any], AfterValidator(Section)]
Purpose = Literal["train", "evaluate", "use"]


class Spec(ts.Settings):
    """A checked config file. A subclass gives `model` and `data` their own `ts.Settings`."""

    recipe: str
    model: Any
    data: Any
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    trainer: ts.Config = Field(default_factory=ts.Config)
    vars: dict[str, Any] = Field(default_factory=dict)
    """Any values, for the other sections to refer to as `${vars.name}`."""
    _purpose: Purpose = PrivateAttr("train")

    @property
    def purpose(self) -> Purpose:
        """A recipe may skip data that is not needed. To predict or export is to "use"."""
        return self._purpose

    def for_purpose(self, purpose: Purpose) -> Self:
        spec = self.model_copy()
        spec._purpose = purpose
        return spec

    def make_trainer(
        self, model: Any, train_data: Any, *, callbacks: Sequence[Any] = (), **options: Any
    ) -> "ts.Trainer":
        """A `ts.Trainer` with this file's optimizer, schedule, averaging and settings.

        `options` are the trainer's own arguments, and take precedence.
        """
        from_file = {
            "optimizer": self.optimizer.build,
            "scheduler": self.optimizer.scheduler(self.trainer),
            "callbacks": [*self.optimizer.callbacks(), *callbacks],
            "config": self.trainer,
        }
        return ts.Trainer(model, train_data, **(from_file | options))


class OpenSpec(Spec):
    """What a recipe gets that declares no sections of its own."""

    model: OpenSection
    data: OpenSection


@dataclass
class Job:
    """A trainer, and what else the recipe can do with its model.

    The command line puts the trained weights in the model before it calls any of these.
    """

    trainer: "ts.Trainer"
    predict: Callable[[list[str]], Iterable[dict[str, Any]]] | None = None
    """Input files to one row of plain values for each sample, in order. Runs on every rank."""
    export: Callable[[Path], None] | None = None
    """Writes the model into an existing, empty folder. Runs in one process, on the CPU."""
    sample: Callable[[], str] | None = None
    """Text that shows what the model has learned. Runs on every rank, after training."""
    derived: dict[str, Any] = field(default_factory=dict)
    """Keys of the `model` section that were worked out from the data, such as label names.
    They are saved in the run's config.yaml, so later commands build the same model."""
