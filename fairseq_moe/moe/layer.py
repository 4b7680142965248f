"""The MoE layer: a replacement for a transformer's feed-forward network."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from fairseq_moe.kernels.dtypes import autocast
from fairseq_moe.kernels.fusing import twins
from fairseq_moe.moe.conditional import ConditionalMix
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.conversions import Unquantisable, refuse_tracing
from fairseq_moe.moe.dispatch import DISPATCHES
from fairseq_moe.moe.experts import Activation, Experts
from fairseq_moe.moe.record import Hints, Routing
from fairseq_moe.moe.sharded_experts import ShardedExperts
from fairseq_moe.parallel.mesh import expert_groups


class MoELayer(Unquantisable):
    def __init__(
        self,
        model_dim: int,
        hidden_dim: int,
        config: MoEConfig | None = None,
        activation: Activation = torch.relu,
        dense_dim: int | None = None,
    ) -> None:
        """`dense_dim` is the hidden width of CMR's dense network, if not that of an expert."""
        super().__init__()
        self.config = config = config or MoEConfig()
        self.router = config.router_class(model_dim, config)
        sizes, ranks = (config.expert_count, model_dim, hidden_dim), config.expert_parallel_size
        self.experts = (
            ShardedExperts(*sizes, activation, expert_groups(ranks))
            if ranks > 1
            else Experts(*sizes, activation)
        )
        self.experts.kernel = config.kernel
        self.shared = self.cmr = None
        if config.shared_experts:  # A sum of networks is one network, as wide as all of them.
            self.shared = Experts(1, model_dim, config.shared_experts * hidden_dim, activation)
        if config.cmr:
            self.cmr = ConditionalMix(
                model_dim, dense_dim or hidden_dim, activation, config.cmr_gate_drop
            )

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, hints: Hints | None = None
    ) -> tuple[Tensor, Routing]:
        """(..., L, D) -> (..., L, D), and the routing of the real tokens in row-major order.

        `padding_mask` (..., L) is true at padding, where the output is zero.
        """
        refuse_tracing()
        real = None if padding_mask is None else ~padding_mask.bool()
        tokens = x.reshape(-1, x.size(-1)) if real is None else x[real]
        if hints is None and self.router.reads_whole_sentence:
            sentences = torch.arange(x.shape[:-1].numel(), device=x.device) // x.size(-2)
            hints = Hints(sentences=sentences if real is None else sentences[real.flatten()])
        output, routing = self._forward_tokens(tokens, hints)
        if real is not None:
            output = output.new_zeros(x.shape).index_put((real,), output)
        return output.view(x.shape), routing

    def update_balance(self, *routings: Routing) -> None:
        """Call after each optimiser step, on every rank, with the routings of its micro-batches.

        It moves the balancing bias and the shares of scope `update`. fairseq's trainer needs no call.
        """
        loads = torch.stack([torch.stack(routing.loads()) for routing in routings]).sum(0)
        if dist.is_initialized():
            dist.all_reduce(loads)
        self.router.balance.update(*loads)

    def _forward_tokens(self, tokens: Tensor, hints: Hints | None) -> tuple[Tensor, Routing]:
        routing = self.router(tokens, hints)
        inputs = autocast(tokens)
        dispatch = DISPATCHES[self.config.dispatch]
        # The twin has a row for each assignment, and under expert choice most of those are empty.
        if (fused := twins()) is not None and not self.router.reads_whole_sentence:
            dispatch = fused.sorted_dispatch
        output = dispatch(inputs, self._mask_experts(routing), self.experts)
        if self.shared is not None:
            output = output + self.shared(inputs, [len(inputs)])
        if self.cmr is not None:
            output, gate = self.cmr(tokens, output)
            routing = replace(routing, gate=gate)
        if self.config.fom:
            output = output * self._survival(routing.weights[:, :1], self.config.fom).to(
                output.dtype
            )
        return output, routing

    def _mask_experts(self, routing: Routing) -> Routing:
        if not self.config.eom:
            return routing
        survival = self._survival(routing.weights, self.config.eom)
        assignments = routing.assignments.masked_fill(survival == 0, routing.expert_count)
        return replace(routing, assignments=assignments, weights=routing.weights * survival)

    def _survival(self, like: Tensor, rate: float) -> Tensor:
        """Output masking: zeros and ones in training, with no rescaling, and else their mean."""
        chance = torch.full_like(like, 1 - rate)
        return chance.bernoulli() if self.training else chance
