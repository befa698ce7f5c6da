# nanoGPT's published CPU recipe: its model, its AdamW settings and its 2,000 steps.
#
# The text is data/tinyshakespeare/input.txt in github.com/karpathy/char-rnn.
recipe: lm

model:
  design: gpt2
  layers: 4
  heads: 4
  width: 128
  context: 64
  prompt: "ROMEO:"
  generation: {max_new_tokens: 300, temperature: 0.8}

data:
  train: data/tinyshakespeare/input.txt # With no data.valid, the last 10% is held out.

optimizer:
  name: adamw
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  schedule: {name: cosine, warmup: 100, floor: 0.1}

trainer:
  run_dir: runs/shakespeare-published
  batch_size: 12
  max_steps: 2000
  drop_last: true
  clip_norm: 1.0
