"""The default loss gives each architecture's own loss and gradient: whole, split and packed.

The suite runs the first few of each list. Run all of them with `pytest -m slow tests/losses`.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import truestep as ts
from tests.losses.architectures import build, collate_for, samples_for
from truestep.losses.contract import as_loss
from truestep.losses.hugging_face import ModelLoss
from truestep.losses.packing import mixes_packed_samples

BALANCED = {"output_router_logits": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}

PACKED = [
    ("GPT2LMHeadModel", {}),
    ("LlamaForCausalLM", {}),
    ("Qwen2ForCausalLM", {}),
    ("Gemma2ForCausalLM", {"final_logit_softcapping": 0.05}),
    ("Qwen3ForCausalLM", {}),
    ("MistralForCausalLM", {}),
    ("SmolLM3ForCausalLM", {}),
    ("Gemma3ForCausalLM", {}),
    ("CohereForCausalLM", {}),
    ("GraniteForCausalLM", {"logits_scaling": 1.0005}),
    ("PhiForCausalLM", {}),
    ("Phi3ForCausalLM", {}),
    ("Olmo2ForCausalLM", {}),
    ("GPTNeoXForCausalLM", {}),
    ("GPTJForCausalLM", {}),
    ("Starcoder2ForCausalLM", {}),
    ("MixtralForCausalLM", {}),
    ("MixtralForCausalLM", {**BALANCED, "router_aux_loss_coef": 0.0}),
    ("Qwen3MoeForCausalLM", {}),
    ("OlmoeForCausalLM", {}),
    ("OPTForCausalLM", {}),
    ("FalconForCausalLM", {}),
    ("BertLMHeadModel", {"is_decoder": True}),
]
PADDED = [
    ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    ("BloomForCausalLM", {}),
    ("BartForCausalLM", {}),
    ("MambaForCausalLM", {"conv_kernel": 4}),
    ("RwkvForCausalLM", {"attention_hidden_size": 16}),
    ("BambaForCausalLM", {"attn_layer_indices": [1]}),
    ("JambaForCausalLM", {"attn_layer_offset": 1, "use_mamba_kernels": False}),
    ("Qwen3NextForCausalLM", HYBRID),
    ("MiniMaxForCausalLM", HYBRID),
    ("RobertaForCausalLM", {"is_decoder": True}),
    ("BertForMaskedLM", {}),
    ("ModernBertForMaskedLM", {}),
]
OTHER_TASKS = [
    ("Wav2Vec2ForCTC", "transcript", {"ctc_loss_reduction": "mean"}),
    ("Wav2Vec2ForCTC", "transcript", {"ctc_loss_reduction": "sum"}),
    ("ViTForMaskedImageModeling", "masked image", {}),
    ("BertForQuestionAnswering", "span", {}),
    ("T5ForConditionalGeneration", "translation", {"decoder_start_token_id": 1}),
    ("BartForConditionalGeneration", "translation", {}),
    ("MarianMTModel", "translation", {"decoder_vocab_size": 32}),
    ("BertForSequenceClassification", "class", {}),
    ("BertForSequenceClassification", "number", {"num_labels": 1}),
    ("BertForSequenceClassification", "multi-label", {}),
    ("LlamaForSequenceClassification", "class", {}),
    ("DistilBertForTokenClassification", "tags", {}),
    ("DebertaV2ForQuestionAnswering", "span", {}),
    ("ElectraForPreTraining", "tags", {}),
    ("HubertForCTC", "transcript", {}),
    ("WhisperForConditionalGeneration", "spectrogram", {}),
    ("Wav2Vec2ForSequenceClassification", "sound class", {}),
    ("ViTForImageClassification", "image class", {}),
    ("Dinov2ForImageClassification", "image class", {}),
    ("ViTMAEForPreTraining", "shuffled patches", {}),
]
NOT_ADDITIVE = [
    ("MixtralForCausalLM", BALANCED, "balancing loss"),
    ("BambaForCausalLM", {"z_loss_coefficient": 1e-4, "attn_layer_indices": [1]}, "numbers of"),
    ("Qwen3MoeForCausalLM", BALANCED, "balancing loss"),
    ("OlmoeForCausalLM", BALANCED, "balancing loss"),
    ("GraniteMoeForCausalLM", BALANCED, "balancing loss"),
]


def cases(rows, quick):
    marks = [()] * quick + [pytest.mark.slow] * (len(rows) - quick)
    return [pytest.param(*row, marks=m, id=row[0]) for row, m in zip(rows, marks, strict=True)]


def with_gradient(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_is_models_own(model, task, parts, collate=None):
    """Add up the default loss over these parts of the batch, and return the loss function."""
    samples, function = samples_for(task), ModelLoss(model)
    expected = with_gradient(model, model(**collate_for(task)(samples)).loss)
    collate = collate or collate_for(task)
    losses = [as_loss(function(model, collate(samples[p])), len(samples[p])) for p in parts]
    count = sum(loss.count for loss in losses)
    got = with_gradient(model, sum(loss.total for loss in losses) / (count or 1))
    torch.testing.assert_close(got[0], expected[0])
    assert (got[1] - expected[1]).norm() < 2e-5 * expected[1].norm()
    return function


WHOLE, SPLIT = [slice(5)], [slice(1), slice(1, 2), slice(2, 5)]


@pytest.mark.parametrize(("name", "changes"), cases(PACKED, quick=4))
def test_models_that_keep_packed_samples_apart(name, changes):
    model = build(name, **changes)
    assert not mixes_packed_samples(model)
    assert_is_models_own(model, "tokens", WHOLE)
    assert_is_models_own(model, "tokens", WHOLE, ts.TokenCollator(pack=True))
    function = assert_is_models_own(model, "tokens", SPLIT)
    assert (function.split_error, function.keeps_whole) == (None, False)


@pytest.mark.parametrize(("name", "changes"), cases(PADDED, quick=3))
def test_language_models_that_must_be_padded(name, changes):
    model = build(name, **changes)
    assert mixes_packed_samples(model)
    assert_is_models_own(model, "tokens", WHOLE)
    function = assert_is_models_own(model, "tokens", SPLIT)
    assert (function.split_error, function.keeps_whole) == (None, False)


@pytest.mark.parametrize(("name", "task", "changes"), cases(OTHER_TASKS, quick=4))
def test_other_tasks(name, task, changes):
    model = build(name, **changes)
    assert_is_models_own(model, task, WHOLE)
    assert assert_is_models_own(model, task, SPLIT).split_error is None


@pytest.mark.parametrize(("name", "changes", "cause"), cases(NOT_ADDITIVE, quick=2))
def test_a_loss_that_cannot_be_split_is_exact_when_whole_and_says_so(name, changes, cause):
    model = build(name, **changes)
    function = assert_is_models_own(model, "tokens", WHOLE)
    function(model, ts.TokenCollator()(samples_for("tokens")[:1]))
    assert cause in function.split_error
    assert function.keeps_whole


def accuracy_then_loss(logits, labels):
    with torch.no_grad():
        logits.argmax(-1)
    return next_token_loss(logits, labels)


def next_token_loss(logits, labels, ahead=1, **options):
    targets = F.pad(labels, (0, ahead), value=-100)[:, ahead:]
    return F.cross_entropy(logits.view(-1, 32), targets.flatten(), **options)


def banned_token(logits, labels):
    logits[..., 2] = -100
    return next_token_loss(logits, labels)


@pytest.mark.parametrize(
    ("loss", "adds_up"),
    [
        (accuracy_then_loss, True),
        (banned_token, True),
        (functools.partial(next_token_loss, label_smoothing=1e-3), True),
        (functools.partial(next_token_loss, weight=torch.linspace(1, 1.1, 32)), True),
        (lambda x, y: next_token_loss(x, y) + 1e-3 * next_token_loss(x, y, ahead=4), False),
    ],
)
def test_a_causal_model_with_a_loss_function_of_its_own(loss, adds_up):
    model = build("LlamaForCausalLM")
    model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    function = assert_is_models_own(model, "tokens", SPLIT if adds_up else WHOLE)
    assert function.keeps_whole != adds_up
