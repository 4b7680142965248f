"""`--optimizer adam` in one pass over the weights, with fairseq's arithmetic and state."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from fairseq import optim
from fairseq.optim import AMPOptimizer
from fairseq.optim import adam as stock
from omegaconf import DictConfig
from torch import Tensor
from torch.optim.adamw import adamw

from fairseq_moe.checkpoints.migrations import describe_ours
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.kernels.gradient_norm import total_norm
from fairseq_moe.parallel.shards import is_shard


class FairseqAdam(stock.FairseqAdam):
    """Collects the factors that normalise and clip the gradients, and applies them in the step.

    It keeps the stock class's name, which fairseq compares when it resumes.
    """

    factor: float | Tensor = 1.0

    def multiply_grads(self, c: float | Tensor) -> None:
        self.factor = self.factor * c

    def clip_grad_norm(
        self, max_norm: float, aggregate_norm_fn: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        # As in fairseq, sharded experts enter the norm through `aggregate_norm_fn`.
        norm = total_norm([p.grad for p in self.params if p.grad is not None and not is_shard(p)])
        norm = self.factor * (norm if aggregate_norm_fn is None else aggregate_norm_fn(norm))
        if max_norm > 0:
            self.multiply_grads((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def zero_grad(self) -> None:
        self.factor = 1.0
        super().zero_grad()

    @torch.no_grad()
    def step(self, closure: None = None, scale: float = 1.0, groups: None = None) -> None:
        factor, self.factor = self.factor / scale, 1.0
        if any(p.dtype != torch.float32 for p in self.params):
            # The fused kernel cannot keep fp32 moments for half-precision weights.
            super().multiply_grads(factor)
            self.optimizer.step()
            return
        for group in self.param_groups:
            by_step = defaultdict(list)  # LayerDrop leaves some weights behind the others.
            for weight in group["params"]:
                if weight.grad is not None:
                    by_step[self._advance(weight)].append(weight)
            for step, weights in by_step.items():
                self._update(weights, step, factor, group)

    def _advance(self, weight: Tensor) -> int:
        state = self.optimizer.state[weight]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
            )
        state["step"] += 1
        return state["step"]

    def _update(self, weights: list[Any], step: int, factor: float | Tensor, group: dict) -> None:
        states = [self.optimizer.state[weight] for weight in weights]
        beta1, beta2 = group["betas"]
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            list(weights[0].new_full((len(weights),), step - 1)),
            fused=True,
            grad_scale=(weights[0].new_ones(()) / factor).float(),
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            # fairseq adds epsilon before the bias correction, and torch after it.
            eps=group["eps"] / (1 - beta2**step) ** 0.5,
            maximize=False,
        )


@around(AMPOptimizer, "zero_grad")
def _forget_a_skipped_update(zero_grad: Function, optimizer: Any) -> None:
    """After an overflow the step does not run, and its factor must not reach the next one."""
    zero_grad(optimizer)
    optimizer.fp32_optimizer.zero_grad()


@around(optim, "build_optimizer")
def _fuse_for_our_models(build: Function, cfg: Any, params: Any, *rest: Any, **kwargs: Any) -> Any:
    optimizer = build(cfg, params, *rest, **kwargs)
    run = cfg._get_parent() if isinstance(cfg, DictConfig) else None
    ours = run is not None and describe_ours(run.get("model"))
    plain = type(optimizer) is stock.FairseqAdam and type(optimizer.optimizer) is stock.Adam
    if ours and plain and not optimizer.cfg.use_old_adam:
        return FairseqAdam(optimizer.cfg, list(optimizer.params))
    return optimizer
