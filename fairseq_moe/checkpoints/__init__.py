"""Checkpoints as plain data: weights in, weights out, with no fairseq."""
