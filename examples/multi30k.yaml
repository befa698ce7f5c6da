# Fine-tunes t5-small on English to German, with BLEU before and after.
#
# The files are those of data/task1/raw in github.com/multi30k/dataset, unpacked.
# data/multi30k/train stands for train.en and train.de.
recipe: seq2seq

model:
  name: google-t5/t5-small
  label_smoothing: 0.1
  generation: {max_new_tokens: 64}

data:
  train: data/multi30k/train
  valid: data/multi30k/val
  test: data/multi30k/test_2016_flickr
  columns: {source: en, target: de}
  prefix: "translate English to German: "

optimizer:
  name: adamw
  lr: 5e-4
  weight_decay: 0
  schedule: {name: linear, warmup: 0.1}

trainer:
  run_dir: runs/multi30k
  batch_size: 64
  batch_tokens: 1200
  max_steps: 50
  clip_norm: 1.0
  valid: {at_start: true, score: bleu}
