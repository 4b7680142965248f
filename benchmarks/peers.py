"""Other libraries' MoE layers, placed in stock fairseq as `--arch peer_transformer`.

Each is top-2 with a capacity factor of 1, its fastest usual setting: it may drop tokens, which
ours never does.
"""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from typing import Any

import torch
from fairseq.criterions import label_smoothed_cross_entropy as stock
from fairseq.criterions import register_criterion
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from torch import Tensor, nn


class Peer(nn.Module):
    """(L, B, D) -> (L, B, D), leaving its balancing loss in `loss`."""

    loss: Tensor | float = 0.0


class DeepSpeed(Peer):
    def __init__(self, width: int, hidden: int, experts: int, ranks: int = 1) -> None:
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.layer = MoE(
            width, expert, experts, ranks, k=2, use_rts=False, top2_2nd_expert_sampling=False
        )
        self.ranks = ranks
        if ranks > 1:
            import_module("deepspeed").init_distributed("gloo")
            self.layer.set_deepspeed_parallelism()
            for parameter in self.layer.deepspeed_moe.experts.parameters():
                parameter.expert = True

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        if self.ranks > 1:  # It needs as many tokens on every rank.
            most = torch.tensor(len(tokens))
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            tokens = nn.functional.pad(tokens, (0, 0, 0, int(most) - len(tokens)))
        output, self.loss, _ = self.layer(tokens)
        return output[: x.shape[:2].numel()].view_as(x)


class MixtureOfExperts(Peer):
    def __init__(self, width: int, hidden: int, experts: int) -> None:
        from mixture_of_experts import MoE

        super().__init__()
        # Its capacity counts tokens and not choices, so 2 is the others' 1.
        self.layer = MoE(width, experts, hidden, second_policy_train="all", capacity_factor_train=2)

    def forward(self, x: Tensor) -> Tensor:
        # Its first axis counts dispatch groups, and long groups waste the least capacity.
        output, self.loss = self.layer(x if x.size(0) < x.size(1) else x.transpose(0, 1))
        return output if x.size(0) < x.size(1) else output.transpose(0, 1)


class HuggingFace(Peer):
    def __init__(self, width: int, hidden: int, experts: int) -> None:
        from transformers.models.nllb_moe import modeling_nllb_moe as nllb

        super().__init__()
        config = nllb.NllbMoeConfig(d_model=width, num_experts=experts, moe_token_dropout=0)
        self.layer = nllb.NllbMoeSparseMLP(config, hidden)

    def forward(self, x: Tensor) -> Tensor:
        self.layer.router.expert_capacity = None  # Or it would keep that of the first batch.
        return self.layer(x.contiguous(), None)[0]


PEERS = {"deepspeed": DeepSpeed, "mixture-of-experts": MixtureOfExperts, "nllb-moe": HuggingFace}


@register_model("peer_transformer")
class PeerTransformer(TransformerModel):
    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        parser.add_argument("--peer", choices=PEERS)
        parser.add_argument("--experts", type=int)
        parser.add_argument("--peer-ranks", type=int, help="shard DeepSpeed's experts")

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> TransformerModel:
        model = super().build_model(args, task)
        for layer in (*model.encoder.layers[1::2], *model.decoder.layers[1::2]):
            sizes = layer.embed_dim, layer.fc1.out_features, args.experts
            ranks = getattr(args, "peer_ranks", None)
            layer.fc1 = DeepSpeed(*sizes, ranks) if ranks else PEERS[args.peer](*sizes)
            layer.activation_fn = layer.fc2 = nn.Identity()
        return model


register_model_architecture("peer_transformer", "peer_transformer")(base_architecture)


@register_criterion("peer_cross_entropy", dataclass=stock.LabelSmoothedCrossEntropyCriterionConfig)
class PeerCriterion(stock.LabelSmoothedCrossEntropyCriterion):
    def forward(self, model: Any, sample: dict) -> tuple[Tensor, int, dict]:
        loss, size, log = super().forward(model, sample)
        balance = sum(module.loss for module in model.modules() if isinstance(module, Peer))
        return loss + 0.01 * size * balance, size, log
