"""Beam search with fairseq's results, in steps of fixed shapes.

A *place* holds one sentence's hypotheses. In shapes, S counts places, B hypotheses in a place and
L positions.
"""
