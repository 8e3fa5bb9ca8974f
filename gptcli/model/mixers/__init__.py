"""Mixers: the layers that move information between tokens. To add one, write its file and list it here."""

# The key is the mixer's name in `model.mixers` and the name of its file. The value is its class.
MIXERS = {
    "short_conv": "ShortConv",
    "delta_net": "DeltaNet",
    "attention": "Attention",
}
