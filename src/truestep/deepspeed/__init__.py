"""The engine on DeepSpeed. Only `config`, `sections` and `startup` import without DeepSpeed."""
