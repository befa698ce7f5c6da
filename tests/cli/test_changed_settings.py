"""A saved run's scores and weights are never passed off as those of other settings."""

import json

import pytest

from tests.cli.helpers import TRAIN
from tests.recipes.helpers import run_cli, sentences, summary, tiny_tokenizer, write_config


def test_a_finished_run_scores_a_new_test_set():
    run_cli(*TRAIN)
    before = summary("run")["test/loss"]
    run_cli(*TRAIN, "data.test_size=9", "trainer.log.every=3")
    expected = json.loads(run_cli("evaluate", "run", "data.test_size=9"))["test/loss"]
    assert summary("run")["test/loss"] == expected != before


@pytest.mark.parametrize("change", ["optimizer.lr=0.5", "trainer.batch_size=2", "model.gain=2"])
def test_a_finished_run_refuses_a_setting_that_shapes_the_weights(change, capfd):
    run_cli(*TRAIN, "model.gain=1")
    run_cli(*TRAIN, "model.gain=1", change, code=2)
    assert change.partition("=")[0].removeprefix("trainer.") in capfd.readouterr().err


def test_an_adapter_stays_with_its_base_and_its_scale(capfd, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    shape = transformers.GPT2Config(vocab_size=300, n_positions=32, n_embd=8, n_layer=1, n_head=1)
    for name in ("base", "other"):
        transformers.GPT2LMHeadModel(shape).save_pretrained(tiny_tokenizer(name))
    (tmp_path / "text.txt").write_text("\n".join(sentences(40)))
    config = write_config(
        recipe="lm",
        model={"name": "base", "lora": {}, "generation": {"max_new_tokens": 1}},
        data={"train": "text.txt", "valid": "text.txt"},
        trainer={"run_dir": "run", "max_steps": 1, "batch_size": 2},
    )
    run_cli("train", config)

    run_cli("train", config, "model.name=other", "trainer.max_steps=2", code=2)
    assert "model.name" in capfd.readouterr().err
    for command in (("evaluate", "run"), ("export", "run", "out")):
        run_cli(*command, "model.lora.alpha=64", code=2)
        assert "model.lora.alpha=16" in capfd.readouterr().err

    # The run holds the base that it trained on, so the export has it, and does not name the other.
    run_cli("export", "run", "out", "model.name=other")
    assert not (tmp_path / "out/adapter_config.json").exists()
    exported, base = map(transformers.GPT2LMHeadModel.from_pretrained, ("out", "base"))
    assert exported.transformer.wte.weight.equal(base.transformer.wte.weight)
