"""The training loop of both repairs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import trange

from fairseq_moe.moe import MoELayer

STEP_TOKENS = 1024
WARM_UP = 0.05


def bytes_to_train(layer: MoELayer) -> int:
    """For the fp32 weights, their gradients and Adam's two moments."""
    return 4 * torch.float32.itemsize * sum(map(torch.numel, layer.parameters()))


def descend(
    layers: Sequence[MoELayer], loss: Callable[[], Tensor], steps: int, pace: float, title: str
) -> None:
    """Adam on the layers' weights, at a rate that warms up and then falls to zero.

    The layers stay in evaluation mode, since the routing to repair is the one that translates.
    """
    weights = [weight for layer in layers for weight in layer.parameters()]
    for weight in weights:
        weight.requires_grad_().data = weight.data.clone()  # The whole model may share it.
    optimiser = torch.optim.Adam(weights, betas=(0.9, 0.98), fused=True)
    peak = pace * _unit_rate(layers)
    for step in trange(steps, desc=title, leave=None, disable=None):
        share = min((step + 1) / (WARM_UP * steps), 1 - step / steps)
        optimiser.param_groups[0]["lr"] = peak * share
        loss().backward()
        optimiser.step()
        optimiser.zero_grad()


def _unit_rate(layers: Sequence[MoELayer]) -> float:
    """One pace suits models of any size if steps grow with the weights and shrink with the width."""
    matrices = [layer.experts.fc1.weight.detach() for layer in layers]
    return sum(each.std().item() / each.size(-1) ** 0.5 for each in matrices) / len(matrices)
