"""Classifying texts, pairs of texts, or images."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

import truestep as ts
from truestep.recipes.base import Job
from truestep.recipes.classify.examples import Examples
from truestep.recipes.classify.picture_files import holds_pictures
from truestep.recipes.classify.pictures import Augmented, Pictures
from truestep.recipes.classify.settings import ClassifySpec, DataSettings
from truestep.recipes.classify.texts import Texts
from truestep.recipes.held_out import hold_out, needs_training_files
from truestep.recipes.pretrained import export_model
from truestep.utils.credentials import scrub

Inputs = Texts | Pictures


def build(spec: ClassifySpec) -> Job:
    kind = _kind_of_input(spec)
    examples, classes = _read_sets(spec, kind)
    labels = {split: each.numbers(classes) for split, each in examples.items()}
    inputs = kind(spec, classes, examples.get("train"))
    sets: dict[str, Any] = {}
    for split, each in examples.items():
        samples = zip(inputs.samples(each, f"data.{split}"), labels[split], strict=True)
        sets[split] = [sample | {"label": label} for sample, label in samples]
    train = sets.get("train")
    trainer = spec.make_trainer(
        inputs.model,
        Augmented(train) if train and spec.data.augment else train,
        loss=functools.partial(_loss, smoothing=spec.model.label_smoothing),
        valid_data=sets.get("valid"),
        test_data=sets.get("test"),
        collate=inputs.collate,
    )
    return Job(
        trainer,
        predict=functools.partial(_predict, trainer, inputs, spec.data, classes),
        export=functools.partial(export_model, spec.model, inputs.model, inputs.preprocessor),
        derived={"labels": classes, **inputs.derived},
    )


def _kind_of_input(spec: ClassifySpec) -> type[Inputs]:
    if spec.model.input == "image" or (spec.model.input is None and holds_pictures(spec.data)):
        return Pictures
    if spec.model.name == "cnn" or spec.data.augment:
        setting = "data.augment" if spec.data.augment else "model.name=cnn"
        raise ts.UsageError(
            f"{setting} is for images, but data.train is a table."
            " If it lists images, name their column in data.image."
        )
    return Texts


def _read_sets(spec: ClassifySpec, kind: type[Inputs]) -> tuple[dict[str, Examples], list[str]]:
    """Read the data sets that this command needs. Returns them and the class names."""
    data, classes = spec.data, spec.model.labels
    if classes and spec.purpose == "use":
        return {}, classes
    splits = ["train", "valid", "test"] if needs_training_files(spec) else ["valid", "test"]
    sets = {
        split: kind.read(files, data, labelled=True)
        for split in splits
        if (files := getattr(data, split))
    }
    classes = classes or sets["train"].classes()
    if data.hold_out and not data.valid:
        whole = sets["train"]
        identities = [kind.identity(each) for each in whole.inputs]
        sides = hold_out(identities, data.hold_out, "distinct training inputs")
        sets["train"], sets["valid"] = map(whole.take, sides)
    return sets, classes


def _logits(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    output = model(**{key: value for key, value in batch.items() if key != "label"})
    logits: Tensor = getattr(output, "logits", output)
    return logits.float()


def _loss(model: nn.Module, batch: dict[str, Tensor], smoothing: float) -> ts.Loss:
    logits, labels = _logits(model, batch), batch["label"]
    smoothing = smoothing if model.training else 0.0
    total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    correct = (logits.argmax(1) == labels).sum()
    return ts.Loss(total, count=len(labels), metrics={"accuracy": correct})


def _predict(
    trainer: "ts.Trainer", inputs: Inputs, data: DataSettings, classes: list[str], files: list[str]
) -> Iterator[dict[str, Any]]:
    examples = inputs.read(files, data, labelled=False)
    logits = trainer.predict(inputs.samples(examples, ", ".join(files)), _logits)
    for row, probabilities in enumerate(logits.softmax(1)):
        yield {
            "input": scrub(examples.place(row)),
            "label": classes[probabilities.argmax()],
            "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
        }
