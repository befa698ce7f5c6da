# A character-level GPT of nanoGPT's CPU size (0.8M parameters), trained with Muon.
#
# The text is data/tinyshakespeare/input.txt in github.com/karpathy/char-rnn. For your own:
#   truestep train examples/shakespeare.yaml data.train=my.txt
recipe: lm

model:
  layers: 4
  heads: 4
  width: 128
  context: 64
  prompt: "ROMEO:"
  generation: {max_new_tokens: 300, temperature: 0.8}

data:
  train: data/tinyshakespeare/input.txt # With no data.valid, the last 10% is held out.

optimizer:
  name: muon
  lr: 0.022
  momentum: 0.9
  weight_decay: 0
  rest: {name: adamw, lr: 0.01, betas: [0.9, 0.99], weight_decay: 0}
  schedule: {name: wsd, warmup: 10, decay: 0.6}

trainer:
  run_dir: runs/shakespeare
  batch_size: 12
  max_steps: 280
  clip_norm: 1.0
