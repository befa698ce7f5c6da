"""A small network for small images."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from safetensors.torch import load_file, save_file
from torch import Tensor, nn


class CNN(nn.Module):
    """A CNN for pixels in [0, 1]. It avoids BatchNorm, so splitting a batch changes no result."""

    def __init__(
        self, shape: Sequence[int], widths: Sequence[int], dropout: float, labels: Sequence[str]
    ) -> None:
        super().__init__()
        self.settings = {"shape": shape, "widths": widths, "dropout": dropout, "labels": labels}
        channels, height, width = shape
        self.stages = nn.Sequential()
        for wider in widths:
            pool = nn.MaxPool2d(2, ceil_mode=True)
            self.stages.append(nn.Sequential(*_layer(channels, wider), *_layer(wider, wider), pool))
            channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(channels * height * width, len(labels))

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits: Tensor = self.head(self.dropout(self.stages(pixel_values - 0.5).flatten(1)))
        return logits

    def save_pretrained(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.settings, indent=2))

    @classmethod
    def from_pretrained(cls, folder: str | Path) -> Self:
        """Load an exported network, in eval mode."""
        model = cls(**json.loads(Path(folder, "config.json").read_text()))
        model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return model.eval()


def _layer(channels: int, wider: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, wider, 3, padding=1, bias=False)
    return [convolution, nn.GroupNorm(math.gcd(wider, 4), wider), nn.ReLU()]
