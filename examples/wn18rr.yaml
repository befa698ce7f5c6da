# ComplEx on WN18RR.
# Data: WN18RR.tar.gz from github.com/TimDettmers/ConvE, unpacked into data/wn18rr.
recipe: kge

model:
  name: complex
  dim: 128
  training: KvsAll
  loss: softmax
  n3: 0.05

data:
  train: data/wn18rr/train.txt
  valid: data/wn18rr/valid.txt
  test: data/wn18rr/test.txt

optimizer:
  name: adagrad
  lr: 0.5

trainer:
  run_dir: runs/wn18rr
  batch_size: 512
  max_epochs: 10
  log: {every: 100}
  valid: {every: 2 epochs}
