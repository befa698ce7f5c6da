"""From a config file to a recipe's job."""

import importlib
import inspect
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import truestep as ts
from truestep.cli.config_file import ConfigFile, read_yaml, resolve
from truestep.distributed.init import connect
from truestep.errors import UsageError, nearest
from truestep.metrics import records
from truestep.metrics.redaction import flatten, was_hidden
from truestep.recipes import BUILT_IN
from truestep.recipes.base import Job, OpenSpec, Purpose, Spec
from truestep.utils.filesystems import locate


@dataclass(frozen=True)
class Recipe:
    """A recipe's function, with the checked config that it will be given."""

    function: Callable[[Any], Any]
    spec: Spec
    file: ConfigFile

    def job(self) -> Job:
        # Once the ranks have met, a slip that the recipe finds is reported by one of them.
        connect(self.spec.trainer.device)
        seed = self.spec.trainer.seed
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        made = self.function(self.spec)
        job = Job(made) if isinstance(made, ts.Trainer) else made
        if not isinstance(job, Job):
            raise UsageError(
                f"The recipe {self.spec.recipe} returned {type(made).__name__}. "
                "Return a ts.Trainer, without calling fit()."
            )
        job.trainer.hyperparameters = self._saved(job)
        return job

    def _saved(self, job: Job) -> Any:
        """Every section but the trainer's, which the trainer saves itself."""
        sections = self.spec.model_dump(exclude={"trainer"})
        sections["model"] |= job.derived
        sections["vars"] |= job.trainer.hyperparameters or {}
        return self.file.for_saving(sections)


def load_config(path: str, overrides: Sequence[str] = ()) -> Recipe:
    """Check a config file and its overrides, without building anything."""
    values = read_yaml(path)
    if (run := _run_of(path)) is not None and isinstance(values.get("trainer"), dict):
        values["trainer"]["run_dir"] = run  # wherever the run is now, and wherever we are
    return check(resolve(values, overrides), "train", beside=Path(path).parent)


def check(file: ConfigFile, purpose: Purpose, beside: Path | None = None) -> Recipe:
    # A heading with nothing under it is an empty section.
    values: dict[str, Any] = {"model": {}, "data": {}}
    values |= {key: value for key, value in file.values.items() if value is not None}
    _refuse_hidden({name: values.get(name) for name in ("model", "data", "optimizer")})
    function, values["recipe"] = _find_recipe(values, beside)
    try:
        spec = _spec_class(function).parse(values)
    except UsageError as error:
        raise UsageError(file.without_secrets(str(error))) from None
    return Recipe(function, spec.for_purpose(purpose), file)


def _refuse_hidden(sections: dict[str, Any]) -> None:
    for key, value in flatten(sections).items():
        if any(was_hidden(key, each) for each in (value if isinstance(value, list) else [value])):
            raise UsageError(
                f"{key} looked like a credential, so the run did not save it. Add {key}=... to "
                "the command, or train with it written as ${oc.env:NAME}."
            )


def _run_of(path: str) -> str | None:
    """The run that saved this config file, if one did."""
    folder, _, name = path.rpartition("/")
    system, inner = locate(folder or ".")
    marks = (system.exists(f"{inner}/{each}") for each in (records.EVENTS, records.METRICS))
    return (folder or ".") if name == records.CONFIG and all(marks) else None


def _find_recipe(values: dict[str, Any], beside: Path | None) -> tuple[Callable[[Any], Any], Any]:
    """The function, and a name that finds it again from any directory."""
    name = values.get("recipe")
    if not isinstance(name, str) or (name not in BUILT_IN and ":" not in name):
        problem = "is required." if name is None else f"{name!r} is not a recipe."
        hint = nearest(str(name), BUILT_IN)
        raise UsageError(f"recipe: {problem} {hint} Your own is written as module:function.")
    location, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    folder, module_name = Path(location).parent, Path(location).name.removesuffix(".py")
    top = module_name.partition(".")[0]
    if name not in BUILT_IN:
        sys.path.append(str(Path.cwd()))
        for home in [(beside or Path()) / folder, folder, Path()]:
            if (home / f"{top}.py").is_file() or (home / top).is_dir():
                sys.path.insert(0, str(home.absolute()))
                name = f"{home.absolute() / module_name}:{attribute}"
                break
    try:
        module = importlib.import_module(module_name or name)
    except ModuleNotFoundError as error:
        if not f"{module_name or name}.".startswith(f"{error.name}."):
            raise  # The recipe was found, and its own import failed.
        raise UsageError(
            f"recipe: there is no module {module_name!r} beside the config file, "
            "in the working directory or installed."
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        hint = nearest(attribute, functions) if functions else f"It is {module!r}."
        raise UsageError(f"recipe: {module_name} has no function {attribute!r}. {hint}")
    return function, name


def _spec_class(function: Callable[..., Any]) -> type[Spec]:
    signature = inspect.signature(function)
    try:
        (first,) = signature.bind(None).arguments
    except TypeError:
        raise UsageError(f"recipe: {function.__name__} should take just the config.") from None
    kind = signature.parameters[first].annotation
    if isinstance(kind, str):  # Other annotations may name what only a type checker imports.
        kind = getattr(inspect.getmodule(function), kind, None)
    declared = isinstance(kind, type) and issubclass(kind, Spec) and kind is not Spec
    return kind if declared else OpenSpec
