# `truestep demo` sets data.train to the language reference that ships inside Python.
recipe: lm
model:
  layers: 4
  heads: 4
  width: 128
  context: 64
  prompt: "The \"for\" statement is used to"
  generation: {max_new_tokens: 400, temperature: 0.7}
data:
  hold_out: 0.05
optimizer:
  name: muon
  lr: 0.015
  momentum: 0.9
  weight_decay: 0
  rest: {name: adamw, lr: 0.01, betas: [0.9, 0.99], weight_decay: 0}
  schedule: {name: wsd, warmup: 0.03, decay: 0.6}
trainer:
  batch_size: 12
  max_steps: 600
  drop_last: true
  clip_norm: 1.0
  valid: {every: 200}
