"""The settings of one MoE layer. Each field is also the flag `--moe-<field>`."""

from dataclasses import dataclass
from typing import Any

from fairseq_moe.errors import SettingError, flag
from fairseq_moe.settings import check_limits, setting

ROUTERS: dict[str, Any] = {}
"""Filled by `register_router`."""

SHARE = {"minimum": 0, "below": 1}


@dataclass(frozen=True)
class MoEConfig:
    expert_count: int = setting(8, "experts in each MoE layer", minimum=1)
    top_k: int = setting(2, "experts that each token visits", minimum=1, scope="adjustable")
    shared_experts: int = setting(0, "further experts that every token visits", minimum=0)
    router: str = setting("softmax", "how experts are scored and chosen", choices=ROUTERS)
    route_by: str = setting(
        "token", "what the router reads", choices=("token", "sentence", "language")
    )
    gate_noise: float | None = setting(
        None,
        "training noise on the logits, times 1 / experts; unset = 0, or 1 for load_importance",
        minimum=0,
        scope="adjustable",
    )

    balance_loss: str = setting(
        "gshard",
        "load-balancing loss",
        choices=("gshard", "load_importance", "none"),
        scope="adjustable",
    )
    balance_scope: str = setting(
        "batch",
        "whose load the balancing loss sees",
        choices=("batch", "update"),
        scope="adjustable",
    )
    bias_update_rate: float = setting(
        0.0, "step of the loss-free balancing bias", minimum=0, scope="adjustable"
    )

    capacity_factor: float = setting(
        0.0,
        "in training, an expert takes at most this many times its even share; 0 = no limit",
        minimum=0,
        scope="adjustable",
    )
    batch_prioritized_routing: bool = setting(
        False, "a full expert drops the least confident tokens", scope="adjustable"
    )
    second_expert_policy: str = setting(
        "all",
        "how training takes the second expert",
        choices=("all", "random", "sampling"),
        scope="adjustable",
    )
    normalize_gate_prob_before_dropping: bool = setting(
        False, "do not pass a dropped choice's weight to the others", scope="adjustable"
    )

    eom: float = setting(
        0.0, "chance of masking one expert's output for a token", **SHARE, scope="adjustable"
    )
    fom: float = setting(
        0.0, "chance of masking the layer's output for a token", **SHARE, scope="adjustable"
    )
    cmr: bool = setting(False, "a learned gate mixes the experts with a dense network")
    cmr_gate_drop: float = setting(
        0.0, "dropout on that gate", name="cmr_gate_drop", **SHARE, scope="adjustable"
    )

    expert_parallel_size: int = setting(
        1, "ranks that share one set of experts", minimum=1, scope="run"
    )
    dispatch: str = setting(
        "auto",
        "how tokens reach their experts; auto is sorted",
        choices=("auto", "einsum", "sorted"),
        scope="run",
    )
    kernel: str = setting(
        "auto",
        "of the experts' products; auto is Triton on a GPU",
        choices=("auto", "torch", "triton"),
        scope="run",
    )

    expert_groups: int = setting(
        1,
        "groups of neighbouring experts, among which a token picks first",
        minimum=1,
        scope="adjustable",
    )
    top_groups: int = setting(1, "groups that a token picks", minimum=1, scope="adjustable")

    def __post_init__(self) -> None:
        check_limits(self, "moe_")
        for wrong, message in self._conflicts():
            if wrong:
                raise SettingError(message)
        for name in self.router_class.refuses:
            if getattr(self, name) not in (getattr(MoEConfig, name), 0, "none"):
                raise SettingError(
                    f"{flag('moe_' + name)} {getattr(self, name)} does not work with "
                    f"--moe-router {self.router}; drop one."
                )

    @property
    def router_class(self) -> Any:
        return ROUTERS[self.router]

    @property
    def noise_deviation(self) -> float:
        needed = self.balance_loss == "load_importance"
        return (float(needed) if self.gate_noise is None else self.gate_noise) / self.expert_count

    @property
    def is_noisy(self) -> bool:
        """Whether training draws random numbers that change the layer's output."""
        masks = self.eom or self.fom or self.cmr_gate_drop
        return bool(masks or self.noise_deviation) or self.second_expert_policy != "all"

    @property
    def skips_padding(self) -> bool:
        """Whether the layer can be given padding, as `Hints.padding`, and spend no work on it."""
        others = self.capacity_factor or self.shared_experts or self.cmr
        return self.router_class.reads_one_token and self.route_by == "token" and not others

    @property
    def keeps_balance_state(self) -> bool:
        return self.balance_scope == "update" or self.bias_update_rate > 0

    def _conflicts(self) -> list[tuple[Any, str]]:
        by_update = self.balance_scope == "update"
        ways_to_choose = (
            self.balance_loss == "load_importance",
            self.bias_update_rate > 0,
            self.second_expert_policy == "sampling",
        )
        return [
            (
                self.expert_count % self.expert_parallel_size,
                f"--moe-expert-parallel-size {self.expert_parallel_size} does not divide "
                f"--moe-expert-count {self.expert_count}; change one of them.",
            ),
            (
                self.top_k > self.expert_count,
                f"--moe-top-k {self.top_k} is more than --moe-expert-count {self.expert_count}; "
                "lower the first or raise the second.",
            ),
            (
                self.balance_loss == "load_importance" and not self.noise_deviation,
                "--moe-balance-loss load_importance needs noise; drop --moe-gate-noise 0.",
            ),
            (
                by_update and self.balance_loss != "gshard",
                f"--moe-balance-scope update does not work with --moe-balance-loss "
                f"{self.balance_loss}; use gshard.",
            ),
            (
                by_update and self.capacity_factor,
                "--moe-capacity-factor depends on how the batch is split, which "
                "--moe-balance-scope update rules out; drop one.",
            ),
            (
                self.batch_prioritized_routing and not self.capacity_factor,
                "--moe-batch-prioritized-routing needs a capacity; add --moe-capacity-factor 1.",
            ),
            (
                self.second_expert_policy != "all" and self.top_k != 2,
                f"--moe-second-expert-policy {self.second_expert_policy} needs --moe-top-k 2; "
                "set that, or use all.",
            ),
            (
                sum(ways_to_choose) > 1,
                "--moe-balance-loss load_importance, --moe-bias-update-rate and "
                "--moe-second-expert-policy sampling each change the choice; use one of them.",
            ),
            (
                not self.router_class.scores_sum_to_one and self.second_expert_policy == "random",
                "--moe-second-expert-policy random needs scores that sum to 1; drop it or "
                f"--moe-router {self.router}.",
            ),
            (
                self.expert_count % self.expert_groups,
                f"--moe-expert-groups {self.expert_groups} does not divide "
                f"--moe-expert-count {self.expert_count}; change one of them.",
            ),
            (
                self.top_groups > self.expert_groups,
                f"--moe-top-groups {self.top_groups} is more than --moe-expert-groups "
                f"{self.expert_groups}; lower the first or raise the second.",
            ),
            (
                self.top_k > self.top_groups * (self.expert_count // self.expert_groups),
                f"--moe-expert-groups {self.expert_groups} leaves a token fewer than --moe-top-k "
                f"{self.top_k} experts to choose from; raise --moe-top-groups.",
            ),
            (
                self.expert_groups > 1 and self.balance_loss == "load_importance",
                "--moe-expert-groups does not work with --moe-balance-loss load_importance, "
                "which presumes a choice among all experts; use gshard.",
            ),
            (self.cmr_gate_drop and not self.cmr, "--cmr-gate-drop needs a gate; add --moe-cmr."),
        ]
