"""`--arch moe_transformer_lm`."""

from typing import Any

from fairseq.models import FairseqLanguageModel, register_model, register_model_architecture
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.multilingual_language_modeling import MultilingualLanguageModelingTask
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.plugin.config.families import LANGUAGE_MODEL
from fairseq_moe.plugin.config.flags import Flags
from fairseq_moe.plugin.model import MoEModel

LENGTH_FLAGS = ("tokens_per_sample", "max_target_positions")


@register_model(LANGUAGE_MODEL.name)
class MoELanguageModel(MoEModel, FairseqLanguageModel):
    """fairseq's `transformer_lm`, with experts in place of some feed-forward networks."""

    family = LANGUAGE_MODEL

    def __init__(self, flags: Flags, task: Any) -> None:
        if not isinstance(task, LanguageModelingTask | MultilingualLanguageModelingTask):
            raise SettingError(f"--arch {LANGUAGE_MODEL.name} needs --task language_modeling.")
        if not flags.get("tokens_per_sample"):  # Unsaid, or in a recipe, the task alone has it.
            flags = {name: getattr(task.args, name, None) for name in LENGTH_FLAGS} | flags
        super().__init__(flags, task)

    def forward(  # type: ignore[override]
        self, src_tokens: Tensor, src_lengths: Any = None, **options: Any
    ) -> tuple[Any, dict[str, Any]]:
        if "incremental_state" in options:
            return self.decoder(src_tokens, **options)
        return self.run(None, src_tokens, **options)

    def flags_to_save(self) -> Flags:
        return super().flags_to_save() | {name: self.flags.get(name) for name in LENGTH_FLAGS}


register_model_architecture(LANGUAGE_MODEL.name, LANGUAGE_MODEL.name)(LANGUAGE_MODEL.fill_defaults)
