"""Numba kernels for decoding on a CPU. They compile once, for all models and shapes.

These are the twins of torch code elsewhere in the package. Their floats are fp32.
"""

from fairseq_moe.kernels.native.attention import attend, store
from fairseq_moe.kernels.native.experts import MOST_EXPERTS, route, sorted_dispatch
from fairseq_moe.kernels.native.rows import layer_norm
from fairseq_moe.kernels.native.words import MOST_HYPOTHESES, choose_words

__all__ = [
    "MOST_EXPERTS",
    "MOST_HYPOTHESES",
    "attend",
    "choose_words",
    "layer_norm",
    "route",
    "sorted_dispatch",
    "store",
]
