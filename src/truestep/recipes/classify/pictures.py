"""Classifying images: the model, its batches and their augmentation."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional as F

from truestep.recipes.classify.cnn import CNN
from truestep.recipes.classify.examples import Examples
from truestep.recipes.classify.picture_files import read_pictures
from truestep.recipes.classify.settings import Augmentation, ClassifySpec
from truestep.recipes.encoding import named_head
from truestep.recipes.images import Picture, Processor, pixels_of
from truestep.recipes.pretrained import load_model

_LONGEST_DEFAULT_SIDE = 64


class Pictures:
    """Builds an image classifier, and reads and collates its inputs."""

    read = staticmethod(read_pictures)

    def __init__(self, spec: ClassifySpec, classes: list[str], train: Examples | None) -> None:
        self.derived: dict[str, Any] = {"input": "image"}
        self.preprocessor: Any = None
        self.model: nn.Module
        if spec.model.name == "cnn":
            self.derived["cnn"] = cnn = spec.model.cnn.model_dump()
            if train and cnn["shape"] is None:
                cnn["shape"] = _default_shape(train.inputs[0])
            self.model = CNN(**cnn, labels=classes)
        else:
            self.preprocessor = Processor(spec.model)
            head = named_head(classes)
            self.model = load_model(
                spec.model, "AutoModelForImageClassification", "SEQ_CLS", **head
            )
        self.collate = PictureCollator(self.preprocessor or Resize(cnn["shape"]), spec.data.augment)

    @staticmethod
    def identity(picture: Picture) -> str:
        """A key for the hold-out split, which does not change when the data is moved."""
        if isinstance(picture, Path):
            return "/".join(picture.parts[-2:])
        return xxhash.xxh3_64_hexdigest(bytes(picture))

    def samples(self, examples: Examples, what: str) -> list[dict[str, Any]]:
        return [{"picture": picture} for picture in examples.inputs]


def _default_shape(picture: Picture) -> tuple[int, int, int]:
    height, width, channels = pixels_of(picture).shape
    scale = min(1, _LONGEST_DEFAULT_SIDE / max(height, width))
    # Use three channels for image files, since the first may be greyscale while others are colour.
    channels = channels if isinstance(picture, np.ndarray) else 3
    return channels, math.ceil(height * scale), math.ceil(width * scale)


class Resize:
    """Resizes pictures to the built-in network's input shape, and scales them to [0, 1]."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._channels, *self._size = shape

    def __call__(self, pictures: list[Picture]) -> Tensor:
        return torch.stack([self._fit(picture) for picture in pictures]) / 255

    def _fit(self, picture: Picture) -> Tensor:
        image = torch.from_numpy(pixels_of(picture).astype(np.float32)).permute(2, 0, 1)
        if list(image.shape[1:]) != self._size:
            image = F.interpolate(image[None], self._size, mode="bilinear", antialias=True)[0]
        if len(image) != self._channels:
            image = image.mean(0).expand(self._channels, -1, -1)
        return image


class Augmented:
    """A data set that adds random augmentation parameters to each sample as it is read.

    Drawing them per sample keeps them independent of how the samples are batched.
    """

    def __init__(self, samples: Sequence[dict[str, Any]]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self._samples[index], "draws": torch.rand(5) * 2 - 1}


class PictureCollator:
    def __init__(
        self, prepare: Callable[[list[Picture]], Tensor], augmentation: Augmentation | None
    ) -> None:
        self._prepare, self._augmentation = prepare, augmentation

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, Tensor]:
        images = self._prepare([sample["picture"] for sample in samples])
        if self._augmentation and "draws" in samples[0]:
            images = _warp(images, torch.stack([s["draws"] for s in samples]), self._augmentation)
        batch = {"pixel_values": images}
        if "label" in samples[0]:
            batch["label"] = torch.tensor([sample["label"] for sample in samples])
        return batch


def _warp(images: Tensor, draws: Tensor, most: Augmentation) -> Tensor:
    turn, zoom, right, down, side = draws.unbind(1)
    angle, scale = turn * math.radians(most.rotate), 1 / (1 + zoom * most.zoom)
    cos, sin = angle.cos() * scale, angle.sin() * scale
    mirror = torch.where(side < 0, -1, 1) if most.flip else 1
    # Correct the rotation for the aspect ratio, since affine_grid scales both axes to [-1, 1].
    aspect, span = images.shape[2] / images.shape[3], 2 * most.shift
    rows = [cos * mirror, -sin * aspect * mirror, right * span, sin / aspect, cos, down * span]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
