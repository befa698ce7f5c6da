trainer:
  run_dir: run
  seed: 0
  batch_size: 8
  batch_tokens: null
  micro_batch_size: 3
  max_steps: 8
  max_epochs: null
  max_time: null
  shuffle: true
  drop_last: false
  num_workers: 0
  device: cpu
  precision: fp32
  compile: false
  clip_norm: 0.5
  clip_value: null
  init_from: null
  loss_scale:
    initial: 65536.0
    floor: 1.0
    growth_window: 2000
  log:
    every: 2 steps
    trackers: []
    project: truestep
    progress: true
    flops_per_target: null
    peak_flops: null
  valid:
    every: 1 epoch
    after: null
    at_start: false
    score:
    - loss
    mode: null
    patience: null
    min_delta: 0.0
    load_best: false
  checkpoint:
    every: 10 minutes
    after: null
    keep_last: 2
    keep_best: 0
    keep_weights: 0
    only_improved: false
  parallel:
    engine: ddp
    replicate: 1
    wrap: null
    tensor: 1
    tensor_plan: null
    pipeline: 1
    pipeline_schedule: 1f1b
    pipeline_split: parameters
    activation_checkpointing: false
    sync_batch_norm: false
    deepspeed: null
  guard:
    max_skipped: 10
    spike: null
    rollbacks: 0
    stall: 10 minutes
    drift_every: 1000
  debug:
    profile_steps: 0
    profile_skip: 10
    anomaly: false
    debugger_rank: null
    debugger_port: 5678
