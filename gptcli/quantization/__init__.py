"""Quantisation: rounding a checkpoint's weights to int8 or int4."""
