"""Training backends, which compute the loss and gradients of a batch in PyTorch or in the CPU kernels."""
