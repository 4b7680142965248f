"""Flags of Meta's fork that select nothing here. Each is accepted, or refused with advice."""

from argparse import SUPPRESS, ArgumentParser
from typing import Any, NamedTuple

from fairseq_moe.errors import SettingError, flag


class ForkFlag(NamedTuple):
    accepted: Any
    """The value that asks for what this model always does."""
    advice: str = ""


DENSE_WIDTH = "use --moe-freq 0 with --encoder-ffn-embed-dim and --decoder-ffn-embed-dim"
FORK_FLAGS = {
    "moe_gating_use_fp32": ForkFlag(True),
    "use_moe_pad_mask": ForkFlag(True),
    "moe_eval_capacity_token_fraction": ForkFlag(1.0, "evaluation drops no token, so use 1.0"),
    "moe_normalize_expert_grad": ForkFlag("world_size", "gradients are exact, so use world_size"),
    "moe_gate_loss_transform": ForkFlag("none", "use none, and tune --moe-gate-loss-wt"),
    "alternate_ffn_embed_dim": ForkFlag(0, DENSE_WIDTH),
    "alternate_decoder_ffn_embed_dim": ForkFlag(0, DENSE_WIDTH),
    "moe_local_drop": ForkFlag(0.0, "regularise with --moe-eom instead"),
    "use_tutel_moe": ForkFlag(False, "drop it, since the default --moe-dispatch is the fast one"),
    "cmr_log_lang_gates": ForkFlag(
        False, "drop it, and read the mean gate from the log's cmr_gate"
    ),
    "moe_cmr_xgpu": ForkFlag(False, "drop it, since the budget applies to each micro-batch"),
}


def add_fork_flags(parser: ArgumentParser) -> None:
    for name, (accepted, _) in FORK_FLAGS.items():
        kind: dict = (
            {"action": "store_true"} if isinstance(accepted, bool) else {"type": type(accepted)}
        )
        parser.add_argument(flag(name), default=SUPPRESS, help=SUPPRESS, **kind)


def check_fork_flags(flags: dict[str, Any]) -> None:
    for name, (accepted, advice) in FORK_FLAGS.items():
        if advice and flags.get(name, accepted) != accepted:
            raise SettingError(f"{flag(name)} of Meta's fork is not supported like this; {advice}.")
