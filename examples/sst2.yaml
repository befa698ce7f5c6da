# DistilBERT on SST-2's film-review sentiment.
# Data: GLUE's SST-2 (gluebenchmark.com), unpacked into data/sst2.
recipe: classify

model:
  name: distilbert/distilbert-base-uncased

data:
  train: data/sst2/train.tsv
  valid: data/sst2/dev.tsv
  max_length: 128

optimizer:
  name: adamw
  lr: 5e-5
  schedule: {name: linear, warmup: 0.1}

trainer:
  run_dir: runs/sst2
  batch_size: 32
  max_steps: 800
  clip_norm: 1.0
