# ComplEx on the UMLS knowledge graph.
# Data: umls.tar.gz from github.com/TimDettmers/ConvE, unpacked into data/umls.
recipe: kge

model:
  name: complex
  dim: 400
  training: 1vsAll
  loss: softmax
  n3: 0.005

data:
  train: data/umls/train.txt
  valid: data/umls/valid.txt
  test: data/umls/test.txt

optimizer:
  name: adagrad
  lr: 0.1

trainer:
  run_dir: runs/umls
  batch_size: 512
  max_epochs: 30
  log: {every: 1 epoch}
  valid: {every: 2 epochs}
