"""From a config to a finished run: sizing, the one loop, optimizers and the run log."""
