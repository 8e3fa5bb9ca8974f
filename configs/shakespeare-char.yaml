# One token a character, with the shape of nanoGPT's CPU demo. `shakespeare` reaches a better model sooner.
data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn. A path on the command line replaces it.
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed

tokenizer:
  kind: char

model:
  layers: 4
  heads: 4
  width: 128
  context: 64

train:
  steps: 2000
  batch_size: 24

generate:
  prompt: "ROMEO:"
  temperature: 0.8
  max_tokens: 500
