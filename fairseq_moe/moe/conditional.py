"""Conditional MoE routing (NLLB Team, 2022): a gate decides how much a token needs the experts."""

import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.kernels.dtypes import no_autocast
from fairseq_moe.moe.experts import Activation, Experts


class ConditionalMix(nn.Module):
    def __init__(
        self, model_dim: int, hidden_dim: int, activation: Activation, gate_dropout: float
    ) -> None:
        super().__init__()
        self.dense = Experts(1, model_dim, hidden_dim, activation)
        self.gate = nn.Linear(model_dim, 1)
        self.gate_dropout = gate_dropout

    def forward(self, tokens: Tensor, from_experts: Tensor) -> tuple[Tensor, Tensor]:
        """(T, D), (T, D) -> their mix with the dense network's output, and the fp32 gate (T)."""
        with no_autocast(tokens.device):
            logits = F.linear(tokens.float(), self.gate.weight.float(), self.gate.bias.float())
        gate = F.dropout(logits.sigmoid(), self.gate_dropout, self.training)
        from_dense = self.dense(tokens, [len(tokens)])
        return from_dense.lerp(from_experts, gate.to(from_dense.dtype)), gate[:, 0]
