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

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

import truestep as ts
from truestep.errors import nearest
from truestep.recipes.files import suffix
from truestep.recipes.optimizers import OptimizerSettings

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")


def _absolute(path: str) -> str:
    """Make a local path absolute, so that a saved run finds its files from any directory."""
    is_local = "://" not in path and not path.startswith("dataset:")
    return str(Path(path).expanduser().absolute()) if is_local else path


def _absolute_if_found(name: str) -> str:
    is_built_in = name == "cnn"
    return _absolute(name) if Path(name).expanduser().exists() and not is_built_in else name


Source = Annotated[str, Field(min_length=1), AfterValidator(_absolute_if_found)]
"""A file or a folder, or else a name on the Hugging Face hub."""
Files = Annotated[
    list[Annotated[str, Field(min_length=1), AfterValidator(_absolute)]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]
"""A path, a glob or a URL, or a list of them. Always a list once checked."""


def is_table(path: str) -> bool:
    """Whether a source has rows and columns, and is not plain text."""
    is_dataset = path.startswith("dataset:") or Path(path).is_dir()
    return is_dataset or suffix(path) in _TABLE_SUFFIXES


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

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_outside_their_section(cls, values: Any) -> Any:
        for name, section in cls.model_fields.items():
            given = values.get(name) if isinstance(values.get(name), dict) else ()
            inside = {*getattr(section.annotation, "model_fields", ()), *given}
            if misplaced := inside & (values.keys() - cls.model_fields.keys()):
                key = min(misplaced)
                raise ValueError(f"unknown setting {key!r}. Did you mean '{name}.{key}'?")
        return values

    @property
    def purpose(self) -> Purpose:
        """What the job is for, so that unneeded data is skipped. "use" is predict or export."""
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
        hashes = dict(getattr(self.model, "content_hashes", {}))
        if self.purpose != "train":
            self._check_same_tokenizer_and_config(hashes)
        recorded = {"content_hashes": {"model": hashes}} if hashes else {}
        options["hyperparameters"] = {**recorded, **(options.get("hyperparameters") or {})}
        # These settings give the stored weights their meaning, so a resume may not change them.
        fixed = [f"model.{key}" for key in getattr(type(self.model), "fixed", ["name"])]
        from_file = {
            "fixed": [*fixed, "vars.content_hashes"],
            "optimizer": self.optimizer.build,
            "scheduler": self.optimizer.scheduler(self.trainer),
            "callbacks": [*self.optimizer.callbacks(), *callbacks],
            "config": self.trainer,
        }
        return ts.Trainer(model, train_data, **(from_file | options))

    def _check_same_tokenizer_and_config(self, hashes: dict[str, str]) -> None:
        """A checkpoint holds every weight, but the vocabulary and config.json are read afresh."""
        trained_with = self.vars.get("content_hashes", {}).get("model", {})
        for key in ("name", "tokenizer"):
            if key in hashes and key in trained_with and hashes[key] != trained_with[key]:
                raise ts.UsageError(
                    f"The files of model.{key} have changed since this run was trained. "
                    f"Set model.{key} to a copy of the original ones."
                )


class OpenSpec(Spec):
    """The config of a recipe that does not declare its `model` and `data` sections."""

    model: OpenSection
    data: OpenSection


@dataclass
class Job:
    """A trainer, and what else the recipe can do with its model.

    The command line puts the trained weights in the model before it calls any of these.
    """

    trainer: "ts.Trainer"
    predict: Callable[[list[str]], Iterable[dict[str, Any]]] | None = None
    """Reads input files, and yields a dict of plain values for each sample. Runs on every rank."""
    export: Callable[[Path], None] | None = None
    """Writes the model into an existing, empty folder. Runs in one process, on the CPU."""
    sample: Callable[[], str] | None = None
    """Text that shows what the model has learned. Runs on every rank, after training."""
    derived: dict[str, Any] = field(default_factory=dict)
    """Keys of the `model` section that were worked out from the data, such as label names.
    They are saved in the run's config.yaml, so later commands build the same model."""
