# A small encoder learns which of two answers to a question people preferred.
# Data: the qa_feedback comparisons of github.com/allenai/FineGrainedRLHF, as JSON Lines with
# prompt, chosen and rejected, in data/qa-feedback.
recipe: reward

model:
  name: sentence-transformers/all-MiniLM-L6-v2
  kind: scalar

data:
  train: data/qa-feedback/train.jsonl
  hold_out: 0.15
  test: data/qa-feedback/test.jsonl
  by_prompt: true
  max_length: 256

optimizer:
  name: adamw
  lr: 5e-5
  schedule: {name: linear, warmup: 0.1}

trainer:
  run_dir: runs/reward
  batch_size: 4
  max_epochs: 1
  clip_norm: 1.0
  valid: {every: 42}
