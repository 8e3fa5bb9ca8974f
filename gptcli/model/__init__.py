"""The model: a decoder-only transformer as an `nn.Module`, and descriptions of it that need no torch."""
