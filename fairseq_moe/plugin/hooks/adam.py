"""`--optimizer adam` in one pass over the weights, with fairseq's arithmetic and state."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, groupby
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

MOMENTS = "exp_avg", "exp_avg_sq"
BUCKET = 2**25  # Half-precision weights are widened about this many at a time, to save memory.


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
        for group in self.param_groups:
            by_step = defaultdict(list)  # LayerDrop leaves some weights behind the others.
            for weight in group["params"]:
                if weight.grad is not None:
                    by_step[self._advance(weight)].append(weight)
            for step, weights in by_step.items():
                update = partial(self._update, step=step, factor=factor, group=group)
                if all(weight.dtype == torch.float32 for weight in weights):
                    update(weights, [weight.grad for weight in weights], weights)
                    continue
                # The fused kernel cannot keep fp32 moments for half-precision weights.
                for some in _in_buckets(weights):
                    wide = _widened(some)
                    update(wide, _widened([weight.grad for weight in some]), some)
                    torch._foreach_copy_(some, wide)

    def _advance(self, weight: Tensor) -> int:
        state = self.optimizer.state[weight]
        for name in MOMENTS:  # A memory-efficient run resumes with them on the CPU.
            moment = state[name] if name in state else torch.zeros_like(weight)
            state[name] = moment.to(weight.device, torch.float32)
        state["step"] = state.get("step", 0) + 1
        return state["step"]

    def _update(
        self,
        weights: list[Any],
        grads: list[Any],
        owners: list[Tensor],
        step: int,
        factor: float | Tensor,
        group: dict,
    ) -> None:
        """`owners` are the parameters of which these are the fp32 forms."""
        states = [self.optimizer.state[owner] for owner in owners]
        beta1, beta2 = group["betas"]
        adamw(
            weights,
            grads,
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


def _in_buckets(weights: list[Any]) -> Iterator[list[Any]]:
    ends = accumulate(weight.numel() for weight in weights)
    for _, pairs in groupby(zip(ends, weights, strict=True), lambda pair: pair[0] // BUCKET):
        yield [weight for _, weight in pairs]


def _widened(tensors: list[Any]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=torch.float32) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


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
