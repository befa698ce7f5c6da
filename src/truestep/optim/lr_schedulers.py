"""The optimizers' settings over time, and how they carry over a resume."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truestep.errors import UsageError, check_signature

# Keys of a parameter group that say how it is computed, not what.
_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


class LRSchedulers:
    """Steps the schedulers, and saves them with each parameter group's settings.

    What the script built is remembered. If it builds the same on a resume, the saved state is
    loaded. If not, loading would silently override the change, so the new schedulers are run
    forward to the saved step instead.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        params: Mapping[str, Tensor],
        source: Any,
        total_steps: int | None,
    ) -> None:
        self._params = params
        self._optimizers = optimizers
        self.schedulers = _build(source, self._optimizers, total_steps)
        self.plateaus = [each for each in self.schedulers if isinstance(each, ReduceLROnPlateau)]
        self._stepped = [each for each in self.schedulers if each not in self.plateaus]
        self._steps = 0
        self._scores: list[tuple[int, float]] = []
        self._as_built = {
            **self._snapshot(),
            "kinds": [type(optimizer).__name__ for optimizer in optimizers],
            "total_steps": total_steps if self._stepped else None,
        }

    def step(self) -> list[Any]:
        """Move on, and return each group's learning rate as it was."""
        rates = [group.get("lr") for each in self._optimizers for group in each.param_groups]
        self._steps += 1
        if self._stepped:
            rates = [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]
            for scheduler in self._stepped:
                scheduler.step()
        return rates

    def step_on_score(self, score: float) -> None:
        if self.plateaus:
            self._scores.append((self._steps, score))
        for scheduler in self.plateaus:
            scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._params.items()}
        added = {
            key: {names[held]: True for held in group["params"] if held in names}
            for key, group in self._groups().items()
            if key not in self._as_built["groups"]
        }
        progress = {"steps": self._steps, "scores": self._scores, "added": added}
        return {**self._snapshot(), **progress, "as_built": self._as_built}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        """Returns what the script changed: each setting's name, old value and new value."""
        was, now = state["as_built"], self._as_built
        if was["kinds"] != now["kinds"]:
            raise UsageError(
                f"The optimizer was {' and '.join(was['kinds'])}, and is now "
                f"{' and '.join(now['kinds'])}, which cannot use the saved state. To change it, "
                "start a new run_dir with init_from set to this one."
            )
        self._restore_added_groups(state)
        self._scores = [(step, score) for step, score in state["scores"]]
        changes = _changes(was, now)
        replays = bool(changes and self.schedulers)
        if replays:
            self._replay(state["steps"])
        else:
            for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=False):
                scheduler.load_state_dict(saved)
        for key, group in self._groups().items():
            before, built = was["groups"].get(key, {}), now["groups"].get(key, {})
            for name, value in state["groups"].get(key, {}).items():
                if not replays and before.get(name) == built.get(name):
                    _set(group, name, value)
            if was["schedulers"] and not self.schedulers:
                _set(group, "lr", built.get("lr", group["lr"]))
        self._steps = state["steps"]
        return changes

    def _groups(self) -> dict[str, dict[str, Any]]:
        return {
            f"{index}.{place}": group
            for index, optimizer in enumerate(self._optimizers)
            for place, group in enumerate(optimizer.param_groups)
        }

    def _snapshot(self) -> dict[str, Any]:
        groups = {
            key: {name: _plain(value) for name, value in group.items() if name not in _NOT_SETTINGS}
            for key, group in self._groups().items()
        }
        return {"groups": groups, "schedulers": [_plain(s.state_dict()) for s in self.schedulers]}

    def _restore_added_groups(self, state: Mapping[str, Any]) -> None:
        """Put back the groups that a callback added during the run."""
        parameters = self._params
        for key, names in state["added"].items():
            if key not in self._groups():
                members = [parameters[name] for name in names if name in parameters]
                optimizer = self._optimizers[int(key.partition(".")[0])]
                optimizer.add_param_group({**state["groups"][key], "params": members})

    def _replay(self, steps: int) -> None:
        for optimizer in self._optimizers:
            optimizer._opt_called = True  # type: ignore[attr-defined]
        for until, score in [*self._scores, (steps, None)]:
            while self._stepped and self._steps < until:
                self.step()
            if score is not None:
                for scheduler in self.plateaus:
                    scheduler.step(score)


def _build(source: Any, optimizers: list[Optimizer], total_steps: int | None) -> list[Any]:
    """A function is called for each optimizer. Ready schedulers are taken as they are."""
    if source is None or not optimizers:
        return []
    if isinstance(source, type) or not callable(source):
        made = list(source) if isinstance(source, list | tuple) else [source]
    else:
        made = [_call(source, optimizer, total_steps) for optimizer in optimizers]
    schedulers = [each for each in made if each is not None]
    for each in schedulers:
        if isinstance(each, type) or not hasattr(each, "step") or not hasattr(each, "state_dict"):
            raise UsageError(
                f"scheduler gave {each!r:.80}, not a scheduler. Write, for example, scheduler="
                "lambda optimizer, total_steps: LinearLR(optimizer, 1.0, 0.0, total_steps)."
            )
        if getattr(each, "optimizer", optimizers[0]) not in optimizers:
            raise UsageError("The scheduler belongs to another optimizer than the trainer's.")
    return schedulers


def _call(source: Any, optimizer: Optimizer, total_steps: int | None) -> Any:
    check_signature(source, "scheduler", "optimizer", "total_steps")
    try:
        return source(optimizer, total_steps)
    except TypeError as error:
        if total_steps is None and "NoneType" in str(error):
            raise UsageError(
                "The scheduler needs total_steps, and a stream's length is unknown. Set max_steps."
            ) from error
        raise


def _changes(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    changes = [
        (f"the optimizer's {name}", before[name], value)
        for key, group in now["groups"].items()
        for before in [was["groups"].get(key, {})]
        for name, value in group.items()
        if name in before and name != "initial_lr" and before[name] != value
    ]
    if was["total_steps"] != now["total_steps"]:
        changes.append(("the scheduler's total_steps", was["total_steps"], now["total_steps"]))
    elif was["schedulers"] != now["schedulers"] and not changes:
        changes.append(("the scheduler", "the saved one", "the new one, run forward to this step"))
    return list({str(change): change for change in changes}.values())


def _plain(value: Any) -> Any:
    """A copy that compares by value."""
    if isinstance(value, Tensor):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:  # a scheduler's functions are rebuilt by the script
        return {key: _plain(each) for key, each in value.items() if not callable(each)}
    return copy.deepcopy(value)


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(group.get(name), Tensor):
        group[name].copy_(group[name].new_tensor(value))
    else:
        group[name] = value
