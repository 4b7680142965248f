"""Operations on each row of a matrix."""

import triton
import triton.language as tl
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out, block = x.new_empty(x.shape), triton.next_power_of_2(len(weight))
    layer_norm_kernel[(x.numel() // len(weight),)](
        x.contiguous(), weight, bias, eps, out,
        WIDTH=len(weight), BLOCK=block, num_warps=min(8, max(1, block // 512)),
    )  # fmt: skip
    return out


@triton.jit
def layer_norm_kernel(x, weight, bias, eps, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    scale, shift = tl.load(weight + columns, inside), tl.load(bias + columns, inside)
    values = tl.load(x + cells, inside, 0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    tl.store(out + cells, normal * scale + shift, inside)
