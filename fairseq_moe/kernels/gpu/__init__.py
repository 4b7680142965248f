"""Triton kernels for a GPU: the twins of torch code elsewhere in the package.

They compute in fp32, whatever they read and write.
"""

from fairseq_moe.kernels.gpu.attention import attend, store
from fairseq_moe.kernels.gpu.experts import MOST_EXPERTS, route, sorted_dispatch
from fairseq_moe.kernels.gpu.rows import layer_norm
from fairseq_moe.kernels.gpu.words import MOST_HYPOTHESES, choose_words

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
