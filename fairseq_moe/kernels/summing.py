"""Operations whose weights' gradients are sums over all tokens.

A CPU would add those up in the weights' own dtype, and in bf16, 256 + 1 is 256.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.dtypes import HALF_DTYPES
from fairseq_moe.kernels.fusing import fusable


def _needs_fp32(weight: Tensor) -> bool:
    return weight.dtype in HALF_DTYPES and weight.is_cpu and torch.is_grad_enabled()


@fusable
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if _needs_fp32(weight):
        return layer_norm(x.float(), weight.float(), bias.float(), eps).to(x.dtype)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def embedding(ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
    if _needs_fp32(weight):
        return embedding(ids, weight.float(), padding_id).to(weight.dtype)
    return F.embedding(ids, weight, padding_id)
