"""Finds each sentence's target language, for `--moe-route-by language`."""

from dataclasses import dataclass
from typing import Any

from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from torch import Tensor

from fairseq_moe.errors import SettingError


@dataclass(frozen=True)
class TargetLanguages:
    tags: dict[str, tuple[int, ...]]
    """For each side, the ids of the languages' tags in its dictionary."""
    names: list[str]
    task_args: Any
    """The task's own, so that a change of `target_lang` takes effect."""

    @classmethod
    def of(cls, task: Any) -> "TargetLanguages":
        source_tag, target_tag = (
            task.args.langtoks["main"] if hasattr(task, "data_manager") else (None, None)
        )
        if "tgt" not in (source_tag, target_tag):
            raise SettingError(
                "--moe-route-by language needs a tag for the target language; use --task "
                "translation_multi_simple_epoch with --decoder-langtok or --encoder-langtok tgt."
            )
        symbols = [get_lang_tok(language, task.args.lang_tok_style) for language in task.langs]
        dictionaries = {"encoder": task.source_dictionary, "decoder": task.target_dictionary}
        tags = {side: tuple(map(words.index, symbols)) for side, words in dictionaries.items()}
        return cls(tags, list(task.langs), task.args)

    def find(self, source: Tensor, target: Tensor | None) -> Tensor:
        """Padded tokens (B, L) -> (B) places in the list of languages."""
        if self.task_args.langtoks["main"][0] == "tgt":
            tokens, side = source, "encoder"
        elif target is not None:
            tokens, side = target, "decoder"
        elif requested := self.task_args.target_lang:
            return source.new_full((len(source),), self.names.index(requested))
        else:
            raise SettingError(
                "a model routed by language must know which one; give --target-lang."
            )
        tags = tokens.new_tensor(self.tags[side])
        found, places = (tokens[..., None] == tags).flatten(1).byte().max(1)
        if not found.all():
            raise SettingError(
                "a sentence has no language tag; give the tag flags that the model was trained with."
            )
        return places % len(tags)
