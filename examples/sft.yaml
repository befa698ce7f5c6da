# Fine-tunes distilgpt2 to answer questions, with the loss on the answers only.
#
# The files are JSON Lines with "prompt" and "chosen": the questions and preferred answers of
# tasks/qa_feedback/data/dev_feedback.json in github.com/allenai/FineGrainedRLHF.
# Add model.lora.rank=8 optimizer.lr=5e-4 to train adapters alone.
recipe: lm

model:
  name: distilbert/distilgpt2
  prompt: Who wrote the first dictionary of English?
  generation: {max_new_tokens: 48}

data:
  train: data/qa-feedback/train.jsonl # With no data.valid, the last 10% is held out.
  columns: {prompt: prompt, completion: chosen}
  template: "Question: {prompt}\nAnswer: "
  max_length: 256

optimizer:
  name: adamw
  lr: 1e-4
  weight_decay: 0.01
  schedule: {name: linear, warmup: 0.1}

trainer:
  run_dir: runs/sft
  batch_size: 8
  max_steps: 40
  clip_norm: 1.0
  valid: {at_start: true}
  log: {every: 1}
