"""Builds data loaders that suit the engine's layout and the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, default_collate

from truestep.config import Config
from truestep.data.build import build_loader
from truestep.data.loader import StepLoader
from truestep.distributed.group import Group
from truestep.losses.choose import move_loss
from truestep.losses.contract import LossFunction
from truestep.losses.packing import mixes_packed_samples
from truestep.losses.trials import uses_flash_attention
from truestep.parallel.engine import Engine
from truestep.utils.messages import say

if TYPE_CHECKING:
    from truestep.evaluation.validation import Validation


class Batching(NamedTuple):
    """Which splitting and packing a length-aware collate function may use with this model."""

    may_split: bool
    may_pack: bool
    one_row: bool

    @classmethod
    def find(
        cls,
        model: nn.Module,
        loss: LossFunction,
        collate: Any,
        sets: list[Any],
        config: Config,
        world: Group,
    ) -> "Batching":
        """Decide what the model allows. This may run the model, so call it before sharding."""
        collates = [collate, *(getattr(each, "collate", None) for each in sets)]
        collates += [collate_of(getattr(each, "data", each)) for each in sets]
        could_stay_whole = world.size == 1 and config.micro_batch_size is None
        knows_lengths = any(hasattr(collate, "length") for collate in collates)
        if knows_lengths and could_stay_whole and getattr(loss, "keeps_whole", False):
            return cls(may_split=False, may_pack=False, one_row=False)
        packs = any(getattr(collate, "pack", False) for collate in collates)
        may_pack = not mixes_packed_samples(model) if packs else not hasattr(model, "can_generate")
        if packs and not may_pack:
            say("This model may let packed samples see each other, so they are padded instead.")
        return cls(may_split=True, may_pack=may_pack, one_row=uses_flash_attention(model))


def collate_of(data: Any, given: Any = None) -> Any:
    """`given`, or else a DataLoader's own collate function if it has one."""
    has_own = isinstance(data, DataLoader) and data.collate_fn is not default_collate
    return given or (data.collate_fn if has_own else None)


@dataclass(eq=False)
class LoaderFactory:
    engine: Engine
    config: Config
    batching: Batching
    collate: Any
    """The trainer's collate function, used for any data that has none of its own."""
    train_data: Any

    def __post_init__(self) -> None:
        self.train: StepLoader | None = None
        if self.train_data is not None:
            self.train = self.for_training(self.config)

    def for_training(
        self, config: Config, group: Group | None = None, **options: Any
    ) -> StepLoader:
        options = {"min_micro_batches": self.engine.dims.min_micro_batches, **options}
        data = self.train_data
        return self._build(data, self.collate, config, group, True, "train_data", options)

    def for_evaluation(self, validation: "Validation", name: str) -> StepLoader:
        if validation.loss is not None:
            move_loss(validation.loss, self.engine.model, self.engine.dims.device)
        collate = collate_of(validation.data, validation.collate) or self.collate
        return self._build(validation.data, collate, self.config, None, False, name, {})

    def for_prediction(self, data: Any, collate: Any, seed: int) -> StepLoader:
        collate = collate_of(data, collate) or self.collate
        config = self.config.model_copy(update={"seed": seed})
        name, options = "The data to predict", {"may_pack": False}
        loader = self._build(data, collate, config, None, False, name, options)
        self.limit_micro_batches(loader)
        return loader

    def limit_micro_batches(self, loader: StepLoader) -> None:
        """Use no larger micro-batches than training has found to fit in memory."""
        if self.config.micro_batch_size == "auto" and self.train is not None:
            loader.micro_batch_size = min(loader.micro_batch_size, self.train.micro_batch_size)

    def _build(
        self,
        data: Any,
        collate: Any,
        config: Config,
        group: Group | None,
        training: bool,
        name: str,
        options: dict[str, Any],
    ) -> StepLoader:
        dims = self.engine.dims
        options = {"training": training, "name": name, **self.batching._asdict(), **options}
        return build_loader(data, collate, config, group or dims.batch, dims.device, **options)
