"""The settings of one MoE layer. Each field is also the flag `--moe-<field>`."""

from dataclasses import dataclass, field, fields
from typing import Any

from fairseq_moe.errors import SettingError, require_at_least, require_choice


def setting(default: Any, help: str, **limits: Any) -> Any:
    """A field with its help text, and either `choices` or a `minimum`."""
    return field(default=default, metadata={"help": help, **limits})


def check_limits(config: Any, prefix: str = "") -> None:
    """Hold every `setting` of a dataclass to its limits."""
    for declared in fields(config):
        name, value, limits = (
            prefix + declared.name,
            getattr(config, declared.name),
            declared.metadata,
        )
        if "choices" in limits and value != declared.default:
            require_choice(name, value, limits["choices"])
        if "minimum" in limits and value is not None:
            require_at_least(name, value, limits["minimum"])


@dataclass(frozen=True)
class MoEConfig:
    expert_count: int = setting(8, "experts in each MoE layer", minimum=1)
    top_k: int = setting(2, "experts that each token visits", minimum=1)
    capacity_factor: float = setting(
        0.0,
        "in training, an expert takes at most this many times its even share; 0 = no limit",
        minimum=0,
    )
    balance_loss: str = setting("gshard", "load-balancing loss", choices=("gshard", "none"))
    dispatch: str = setting(
        "auto",
        "how tokens reach their experts; auto is sorted",
        choices=("auto", "einsum", "sorted"),
    )

    def __post_init__(self) -> None:
        check_limits(self, "moe_")
        if self.top_k > self.expert_count:
            raise SettingError(
                f"--moe-top-k {self.top_k} is more than --moe-expert-count {self.expert_count}; "
                "lower the first or raise the second."
            )
