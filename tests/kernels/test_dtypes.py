import pytest
import torch

from fairseq_moe.kernels.dtypes import einsum
from fairseq_moe.kernels.grouped_linear import grouped_linear
from fairseq_moe.kernels.linear import linear


def test_half_meeting_float_is_refused_on_a_cpu_too():
    half, single = torch.ones(2, 2).half(), torch.ones(2, 2)
    with pytest.raises(TypeError, match="unequal dtypes"):
        einsum("ab,bc->ac", half, single)
    with pytest.raises(TypeError, match="unequal dtypes"), torch.autocast("cpu", torch.float16):
        einsum("ab,bc->ac", half, single)
    with pytest.raises(TypeError, match="unequal dtypes"):
        linear(half, single)
    with pytest.raises(TypeError, match="unequal dtypes"):
        grouped_linear(half, single[None], single[:1], [2])
