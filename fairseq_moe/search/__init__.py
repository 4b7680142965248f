"""Beam search with fairseq's results, over any model that can step and reorder."""
