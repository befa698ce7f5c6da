"""Ready-made training jobs that a config file names. `base.py` says what a recipe is."""

BUILT_IN = {
    "lm": "truestep.recipes.lm:build",
    "classify": "truestep.recipes.classify:build",
    "reward": "truestep.recipes.reward:build",
    "seq2seq": "truestep.recipes.seq2seq:build",
    "kge": "truestep.recipes.kge:build",
}
