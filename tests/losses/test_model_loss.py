"""With no loss given, a Hugging Face model's own is used, with its targets counted."""

import copy
import math

import pytest
import torch

import truestep as ts
from tests.support import assert_close

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {**SMALL, "intermediate_size": 8, "num_key_value_heads": 2}
BERT = {
    **SMALL,
    "intermediate_size": 8,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
}
GPT2 = {**SMALL, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
BART = {"vocab_size": 20, "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8, "dropout": 0.0}
T5 = {**SMALL, "d_kv": 4, "d_ff": 8, "dropout_rate": 0.0, "decoder_start_token_id": 0}
MODELS = {
    "GPT2LMHeadModel": GPT2,
    "LlamaForCausalLM": WIDE,
    "Gemma2ForCausalLM": {**WIDE, "head_dim": 4, "final_logit_softcapping": 0.05},
    "BartForCausalLM": BART,  # it does not shift its labels
    "T5ForConditionalGeneration": T5,
    "BertForMaskedLM": BERT,
    "BertForSequenceClassification": BERT,
}


def build(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name]))


def batch_for(name):
    tokens = torch.randint(2, 20, (7, 6), generator=torch.Generator().manual_seed(0))
    labels = torch.where(
        torch.arange(6) < torch.tensor([[0], [0], [6], [1], [3], [5], [2]]), tokens, -100
    )
    return {"input_ids": tokens, "labels": tokens[:, 0] % 2 if "Sequence" in name else labels}


def check_one_step(model, batch):
    reference = copy.deepcopy(model)
    samples = [{key: value[row] for key, value in batch.items()} for row in range(7)]
    config = ts.Config(run_dir="run", batch_size=7, micro_batch_size=2, max_steps=1, shuffle=False)
    trainer = ts.Trainer(
        model, samples, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config
    )
    metrics = trainer.evaluate(samples)
    trainer.fit()

    loss = reference(**batch).loss
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert metrics["loss"] == pytest.approx(loss.item())
    assert_close(ts.load_weights("run"), reference.state_dict())
    return metrics


@pytest.mark.parametrize("name", MODELS)
def test_micro_batches_give_the_models_own_loss_and_gradient_on_the_whole_batch(name):
    metrics = check_one_step(build(name), batch_for(name))
    perplexity = None if "Sequence" in name else pytest.approx(math.exp(metrics["loss"]))
    assert metrics.get("perplexity") == perplexity


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    check_one_step(peft.get_peft_model(build("LlamaForCausalLM"), config), batch_for(""))


def test_a_causal_head_runs_only_where_there_is_a_target(monkeypatch):
    model, batch, rows = build("GPT2LMHeadModel"), batch_for(""), []
    trainer, linear = ts.Trainer(model), torch.nn.functional.linear

    def spy(hidden, weight, bias=None):
        rows.append(hidden.shape[:-1].numel())
        return linear(hidden, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", spy)
    trainer.evaluate([{key: value[row] for key, value in batch.items()} for row in range(7)])
    assert rows == [(batch["labels"][:, 1:] != -100).sum()]


@pytest.mark.parametrize(
    ("name", "packs"), [("GPT2LMHeadModel", True), ("BloomForCausalLM", False)]
)
def test_samples_are_packed_only_for_a_model_that_keeps_them_apart(name, packs):
    kind, rows = getattr(transformers, name), []
    torch.manual_seed(0)
    model = kind(kind.config_class(**SMALL, initializer_range=0.5)).eval()
    samples = [{"input_ids": torch.randint(20, (length,))} for length in (9, 2, 3, 4)]
    with torch.no_grad():
        alone = [(x["input_ids"][None], len(x["input_ids"]) - 1) for x in samples]
        expected = sum(model(x, labels=x).loss.item() * count for x, count in alone) / 14
    trainer = ts.Trainer(model, collate=ts.TokenCollator(pack=True))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    assert trainer.evaluate(samples)["loss"] == pytest.approx(expected)
    assert (sum(rows) < len(samples)) == packs
