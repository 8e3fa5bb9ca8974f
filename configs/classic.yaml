# The decoder of "Attention Is All You Need": sinusoidal positions, add then LayerNorm, ReLU, and Adam.
# To see what has been gained since, run it again with --set model.family=modern --set train.optimizer=muon.
data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn. A path on the command line replaces it.
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed

model:
  family: classic
  layers: 3
  heads: 4
  width: 128
  context: 64
  dropout: 0.1

train:
  steps: 1500
  optimizer: adamw
  lr: 2e-3

generate:
  prompt: "ROMEO:"
  temperature: 0.8
  top_p: 0.9
