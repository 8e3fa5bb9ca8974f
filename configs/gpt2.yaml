# GPT-2 small (124M) with its own tokenizer, and the batch and rate that GPT-3 used at this size.
# It needs a GPU and gigabytes of text: gptcli train corpus/ -c gpt2
# The text below is only enough to see it start.
data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn. A path on the command line replaces it.
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed

tokenizer:
  kind: gpt2

model:
  family: gpt2
  layers: 12
  heads: 12
  width: 768
  mlp_width: 3072
  context: 1024
  dropout: 0

train:
  steps: 19_000  # 10 billion tokens
  batch_size: 512
  optimizer: adamw
  lr: 6e-4
  weight_decay: 0.1
  warmup: 0.04
  eval_every: 250
