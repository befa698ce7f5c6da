from tests.recipes.helpers import tiny_tokenizer


def tiny_bert():
    """The `model` section of an encoder with no dropout, which needs no download."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = {"model_type": "bert", "num_attention_heads": 2, "initializer_range": 0.2}
    return {"tokenizer": tiny_tokenizer(), "config": config | sizes | no_dropout}
