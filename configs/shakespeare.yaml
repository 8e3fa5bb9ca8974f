# Shakespeare in a few minutes on a laptop. The sizing rule chooses the vocabulary and the model.
data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn. A path on the command line replaces it.
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed

generate:
  prompt: "ROMEO:"
  temperature: 0.8
  top_p: 0.9

eval:
  max_bpb: 2.3
