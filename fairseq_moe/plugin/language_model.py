"""`--arch moe_transformer_lm`."""

from typing import Any

from fairseq.models import FairseqLanguageModel, register_model, register_model_architecture
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.multilingual_language_modeling import MultilingualLanguageModelingTask
from torch import Tensor

from fairseq_moe.errors import SettingError, flag
from fairseq_moe.flags.declared import Flags
from fairseq_moe.flags.typed import max_length
from fairseq_moe.plugin.config.families import LANGUAGE_MODEL
from fairseq_moe.plugin.model import MoEModel

LENGTH_FLAGS = ("tokens_per_sample", "max_target_positions")


@register_model(LANGUAGE_MODEL.name)
class MoELanguageModel(MoEModel, FairseqLanguageModel):
    """fairseq's `transformer_lm`, with experts in place of some feed-forward networks."""

    family = LANGUAGE_MODEL

    def __init__(self, flags: Flags, task: Any) -> None:
        if not isinstance(task, LanguageModelingTask | MultilingualLanguageModelingTask):
            raise SettingError(f"--arch {LANGUAGE_MODEL.name} needs --task language_modeling.")
        super().__init__(_long_enough_for(task, flags), task)

    def forward(  # type: ignore[override]
        self, src_tokens: Tensor, src_lengths: Any = None, **options: Any
    ) -> tuple[Any, dict[str, Any]]:
        if "incremental_state" in options:
            return self.decoder(src_tokens, **options)
        return self.run(None, src_tokens, **options)

    def flags_to_save(self) -> Flags:
        return super().flags_to_save() | {name: self.flags.get(name) for name in LENGTH_FLAGS}


def _long_enough_for(task: Any, flags: Flags) -> Flags:
    """fairseq skips the samples that a model is too short for, and still prints a perplexity."""
    lengths: Flags = {name: getattr(task.args, name, None) for name in LENGTH_FLAGS}
    if not flags.get("tokens_per_sample"):  # Unsaid, or in a recipe, the task alone has it.
        return lengths | flags
    limit = max_length(flags, "decoder")
    name = max(lengths, key=lambda name: lengths[name] or 0)
    if lengths[name] <= max(limit, flags["tokens_per_sample"]):
        return flags
    if flags["decoder_learned_pos"]:
        raise SettingError(
            f"{flag(name)} {lengths[name]} is beyond the model's learned positions; give {limit}."
        )
    return flags | lengths


register_model_architecture(LANGUAGE_MODEL.name, LANGUAGE_MODEL.name)(LANGUAGE_MODEL.fill_defaults)
