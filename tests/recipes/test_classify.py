import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import truestep as ts
from tests.recipes.encoders import tiny_bert
from tests.recipes.helpers import (
    check_survives,
    read_rows,
    run_cli,
    sentences,
    summary,
    write_config,
    write_rows,
)
from truestep.recipes.classify.cnn import CNN
from truestep.recipes.classify.examples import Examples
from truestep.recipes.classify.picture_files import read_pictures
from truestep.recipes.classify.pictures import PictureCollator, Resize
from truestep.recipes.classify.settings import Augmentation, DataSettings
from truestep.recipes.images import pixels_of

TRAINER = {"run_dir": "run", "batch_size": 7, "max_steps": 6}
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}
LABELS = np.arange(30) % 3
IMAGES = np.random.default_rng(0).integers(60, size=(30, 9, 8), dtype=np.uint8)
IMAGES[np.arange(30), 3 * LABELS + 1] = 255


def configure_text(**data):
    texts = sentences(30, longest=40)
    rows = [
        {"text": text, "other": other, "label": "cat" if "cat" in text[:30] else "NA"}
        for text, other in zip(texts, sentences(30, seed=1), strict=True)
    ]
    files = {"train": write_rows("train.jsonl", rows), "test": write_rows("test.jsonl", rows[:9])}
    data = files | {"hold_out": 0.2} | data
    return write_config(
        recipe="classify", model=tiny_bert(), data=data, optimizer=SGD, trainer=TRAINER
    )


def configure_images(model=None, **data):
    np.savez("digits.npz", x=IMAGES, y=LABELS)
    return write_config(
        recipe="classify",
        model=model or {"name": "cnn", "cnn": {"widths": [8], "dropout": 0}},
        data={"train": "digits.npz", "test": "digits.npz", "hold_out": 0.2} | data,
        optimizer=SGD | {"lr": 0.01},
        trainer=TRAINER,
    )


def probabilities(run, *files):
    rows = read_rows(run_cli("predict", run, *files))
    return torch.tensor([list(row["probabilities"].values()) for row in rows])


def test_text_pairs_survive_and_export_to_plain_transformers(ranks):
    transformers = pytest.importorskip("transformers")
    check_survives(configure_text(text_pair="other"), ranks)
    run_cli("export", "whole", "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert model.config.id2label == {0: "NA", 1: "cat"}

    rows = read_rows(Path("test.jsonl").read_text())
    logits = torch.cat(
        [model(**tokenizer(r["text"], r["other"], return_tensors="pt")).logits for r in rows]
    )
    Path("train.jsonl").unlink()
    torch.testing.assert_close(probabilities("whole"), logits.softmax(1))
    labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert summary("whole")["test/loss"] == pytest.approx(loss, abs=1e-5)


def test_lora_exports_its_new_head_and_predictions_spare_the_data(capsys):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = configure_text()
    run_cli("train", config, "trainer.run_dir=first", "trainer.max_steps=1")
    run_cli("export", "first", "base")
    lora = ["model={name: base, lora: {}, labels: [NA, cat, 1.0]}"]
    run_cli("train", config, *lora)
    run_cli("export", "run", "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert model.config.id2label == {0: "NA", 1: "cat", 2: "1"}
    text = read_rows(Path("test.jsonl").read_text())[0]["text"]
    logits = model(**transformers.AutoTokenizer.from_pretrained("out")(text, return_tensors="pt"))
    torch.testing.assert_close(probabilities("run")[:1], logits.logits.softmax(1))

    run_cli("predict", "run", "--out", "test.jsonl", code=2)
    assert "is also an input" in capsys.readouterr().err


def test_cut_texts_are_counted_and_new_labels_refused(caplog, capsys):
    config = configure_text(max_length=12)
    rows = [{"text": "cat " * 20, "label": "cat"}, {"text": "a", "label": "NA"}]
    run_cli("train", config, f"data.valid={write_rows('valid.jsonl', rows)}")
    assert "data.valid: cut 1 of 2 texts to 12 tokens" in caplog.text

    write_rows("valid.jsonl", [*rows, {"text": "a", "label": "Cat"}])
    run_cli("train", config, "data.valid=valid.jsonl", "trainer.run_dir=other", code=2)
    assert "valid.jsonl, line 3: the label 'Cat' is not a class" in capsys.readouterr().err


def test_classes_as_spreadsheets_write_them(caplog):
    def classes(*labels):
        return Examples(labels, list(labels), lambda row: f"line {row + 2}").classes()

    assert classes("10", "2.0", "2", "007", "10", "007") == ["2", "007", "10"]
    assert not caplog.text
    assert classes("yes", "yes", "Yes") == ["Yes", "yes"]
    assert "line 4: 'Yes' and 'yes' are taken as two classes" in caplog.text
    with pytest.raises(ts.UsageError, match=r"line 3: the label '3\.8' looks like a measurement"):
        classes("1", "3.8")
    with pytest.raises(ts.UsageError, match="one label"):
        classes("1", "1.0")


def test_augmented_images_survive_and_export(ranks):
    check_survives(configure_images(augment={"rotate": 9, "shift": 0.05, "flip": True}), ranks)
    assert summary("whole")["test/accuracy"] > 0.9
    run_cli("export", "whole", "out")
    logits = CNN.from_pretrained("out")(torch.from_numpy(IMAGES)[:, None] / 255)
    torch.testing.assert_close(probabilities("whole"), logits.softmax(1))


def save_folders():
    image = pytest.importorskip("PIL.Image")
    for number, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Path(f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        image.fromarray(pixels).save(f"pictures/{label}/{number:02}.PNG")
    Path("pictures/.DS_Store").touch()
    return ["pictures"]


def save_idx():
    for name, array in {"a-images-idx3-ubyte.gz": IMAGES, "a-labels-idx1-ubyte.gz": LABELS}.items():
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        Path(name).write_bytes(gzip.compress(header + array.astype("u1").tobytes()))
    return ["a-images-idx3-ubyte.gz"]


def save_npy():
    np.save("x.npy", IMAGES[:, None] / 255)
    np.save("y.npy", LABELS[:, None].astype(float))
    return ["x.npy", "y.npy"]


def save_table():
    save_folders()
    rows = [f"{label}/{number:02}.PNG;{label}" for number, label in enumerate(LABELS)]
    Path("pictures/index.csv").write_text("\n".join(["Image;Label", *rows]))
    return ["pictures/index.csv"]


def save_data_set():
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    columns = {"image": [image.fromarray(each) for each in IMAGES], "label": LABELS}
    datasets.Dataset.from_dict(columns).save_to_disk("saved")
    return ["saved"]


@pytest.mark.parametrize("save", [save_folders, save_idx, save_npy, save_table, save_data_set])
def test_every_way_of_saving_images_reads_the_same(save):
    files = save()
    examples = read_pictures(files, DataSettings(train=files), labelled=True)
    pixels = [pixels_of(each)[..., 0].tolist() for each in examples.inputs]
    expected = zip(map(str, LABELS), IMAGES.tolist(), strict=True)
    assert sorted(zip(examples.labels, pixels, strict=True)) == sorted(expected)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES}, "has no labels"),
        ({"x": IMAGES, "y": LABELS[1:]}, "30 images, but labels of shape"),
        ({"x": IMAGES - 0.5, "y": LABELS}, "has pixels from -0.5"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES}, "Save one of images and one of labels"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "cannot be read as arrays"),
    ],
)
def test_faulty_arrays(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(ts.UsageError, match=f"a.npz.*{message}"):
        read_pictures(["a.npz"], DataSettings(train="a.npz"), labelled=True)


def test_augmentation_moves_pixels_as_its_settings_say():
    def warped(draws, **most):
        collate = PictureCollator(Resize((1, 8, 8)), Augmentation(**most))
        sample = {"picture": IMAGES[0, :8, :, None], "draws": torch.tensor(draws)}
        return collate([sample])["pixel_values"][0, 0]

    image = torch.from_numpy(IMAGES[0, :8]) / 255
    torch.testing.assert_close(warped([1.0, 1, 1, 1, -1]), image)
    torch.testing.assert_close(warped([0.0, 0, 0, 0, -1], flip=True), image.flip(1))
    torch.testing.assert_close(warped([1.0, 0, 0, 0, 0], rotate=90), image.rot90())
    torch.testing.assert_close(warped([0.0, 0, 1, 0, 0], shift=0.25)[:, :6], image[:, 2:])


@pytest.mark.parametrize("lora", [None, {"rank": 2, "merge": True}])
def test_a_hugging_face_image_model_gets_a_new_head_and_exports(lora):
    transformers, image = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.ViTConfig(
        **sizes, num_attention_heads=2, image_size=8, patch_size=4, num_labels=5
    )
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    Path("vit/preprocessor_config.json").write_text(json.dumps(processor))
    run_cli("train", configure_images({"name": "vit", "lora": lora}, train=save_folders()))
    run_cli("export", "run", "out")

    model = transformers.AutoModelForImageClassification.from_pretrained("out")
    assert model.classifier.bias.any(), "the new head starts at zero, and must be trained"
    picture = image.open("pictures/1/01.PNG").convert("RGB")
    inputs = transformers.AutoImageProcessor.from_pretrained("out")(picture, return_tensors="pt")
    expected = model(**inputs).logits.softmax(1)
    torch.testing.assert_close(probabilities("run", "pictures/1/01.PNG"), expected)
