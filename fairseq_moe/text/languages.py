"""Which languages a model translates, and how its input names them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from fairseq_moe.errors import SettingError

# Data folders use these where the text names its own languages.
PLACEHOLDERS = {"src", "tgt", "trg", "source", "target", "input", "output"}

MOST_LISTED = 12
MBART_TASKS = ("translation_from_pretrained_bart", "multilingual_denoising")

Pair = tuple[str, str]


def spelt_for_fairseq(language: str) -> str:
    """fairseq cuts a pair at its hyphens, so pt-BR becomes pt_BR."""
    if not re.fullmatch(r"[^\W_][\w-]*", language):
        raise SettingError(f"{language!r} is no language; use letters, digits, _ and -.")
    return language.replace("-", "_")


def split_names(words: Iterable[str]) -> list[str]:
    """A command's words may each hold several, between commas."""
    return " ".join(words).replace(",", " ").split()


def parse_pairs(words: Iterable[str]) -> list[Pair]:
    """Of words such as "en-de,de-en", each once."""
    pairs = []
    for name in split_names(words):
        if name.count("-") != 1:
            raise SettingError(
                f"--lang-pairs cannot hold {name}; write SOURCE-TARGET, with _ for a hyphen within "
                "a language, as in en-pt_BR. The files may keep their hyphens."
            )
        source, target = map(spelt_for_fairseq, name.split("-"))
        pairs.append((source, target))
    return list(dict.fromkeys(pairs))


@dataclass(frozen=True)
class Tags:
    """The flags of fairseq's multilingual task that decide the language tags."""

    langs: tuple[str, ...] | None
    """In the order of their tags. None if only a file that is not the model's says so."""
    encoder_langtok: str | None = None
    decoder_langtok: bool = False
    lang_tok_replacing_bos_eos: bool = False
    lang_tok_style: str = "multilingual"
    langtoks_specs: tuple[str, ...] = ("main",)
    lang_tok_after_eos: bool = False
    """Our own addition: a source keeps the end that its tag would replace, as in mBART."""

    @classmethod
    def of_mbart(cls, langs: tuple[str, ...], style: str = "mbart") -> "Tags":
        return cls(langs, "src", True, True, style, lang_tok_after_eos=True)

    @classmethod
    def of(cls, task: dict[str, Any], pairs: tuple[str, ...]) -> "Tags":
        """From the task's flags. Those that it lacks have fairseq's defaults."""
        langs = _names(task.get("langs")) or None
        if not (langs or task.get("lang_dict")):
            langs = tuple(sorted({name for pair in pairs for name in pair.split("-")}))
        source, target = task.get("encoder_langtok"), task.get("decoder_langtok")
        if isinstance(task.get("langtoks"), dict):
            source, target = task["langtoks"].get("main", (source, target))
        return cls(
            langs,
            source,
            bool(target),
            bool(task.get("lang_tok_replacing_bos_eos")),
            task.get("lang_tok_style") or cls.lang_tok_style,
            _names(task.get("langtoks_specs")) or cls.langtoks_specs,
            bool(task.get("lang_tok_after_eos")),
        )

    @property
    def name_the_target(self) -> bool:
        return self.decoder_langtok or self.encoder_langtok == "tgt"

    def symbol(self, language: str) -> str:
        return f"[{language}]" if self.lang_tok_style == "mbart" else f"__{language}__"


@dataclass(frozen=True)
class Languages:
    pairs: tuple[str, ...] = ()
    """Like "en-de": those of its latest training. Empty if unknown."""
    targets: tuple[str, ...] = ()
    """Those that it has learnt to write. Empty if unknown."""
    tags: Tags | None = None
    """None for a bilingual model."""

    @classmethod
    def of(cls, task: dict[str, Any]) -> "Languages":
        """As far as the flags of a fairseq task tell."""
        if pairs := _names(task.get("lang_pairs")):
            tags = Tags.of(task, pairs)
            return cls(pairs, tags.langs or (), tags)
        source, target = task.get("source_lang"), task.get("target_lang")
        pairs = (f"{source}-{target}",) if source and target else ()
        if task_name(task) in MBART_TASKS and (langs := _names(task.get("langs"))):
            return cls(pairs, langs, Tags.of_mbart(langs))
        return cls(pairs, (str(target),)) if pairs else cls()

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Languages":
        """The reverse of `asdict`, also by way of JSON."""
        values = _with_tuples(plain)
        values["tags"] = plain["tags"] and Tags(**_with_tuples(plain["tags"]))
        return cls(**values)

    @property
    def are_known(self) -> bool:
        return bool(self.pairs or self.tags)

    @property
    def some_pairs(self) -> str:
        """For fairseq's multilingual task, which needs one even if it is given a direction."""
        langs = (self.tags and self.tags.langs) or ()
        return ",".join(self.pairs) or "-".join((*langs[:1], *langs[-1:]))

    def trained_after(self, earlier: "Languages") -> "Languages":
        """Only a tag can ask for a language that the latest training left out."""
        remembered = earlier.targets if self.tags and self.tags.name_the_target else ()
        targets = (*remembered, *(pair.partition("-")[2] for pair in self.pairs))
        return replace(self, targets=tuple(dict.fromkeys(targets)))

    @property
    def directions(self) -> list[Pair]:
        return [pair.partition("-")[::2] for pair in self.pairs]

    def direction(self, source: str | None, target: str | None) -> tuple[str, str]:
        """The source and the target. Either may be left out where only one is possible."""
        pairs = self.directions
        known_sources = self.tags.langs if self.tags else [a for a, _ in pairs]
        source = source and self._among("source", source, known_sources)
        target = target and self._among("target", target, self.targets)
        if not target:
            from_source = [b for a, b in pairs if a == source]
            target = _only("target", from_source or [b for _, b in pairs] or self.targets)
        if not source:
            sources = [a for a, b in pairs if b == target] or [a for a, _ in pairs]
            sources = sources or list(known_sources or ())
            tagged = self.tags and self.tags.encoder_langtok == "src"
            source = _only("source", sources if tagged else sources[:1])
        return source, target

    def _among(self, side: str, language: str, choices: Sequence[str] | None) -> str:
        if not choices or language in choices:
            return language
        if (respelt := language.replace("-", "_")) in choices:
            return respelt
        if self.tags is None and PLACEHOLDERS & {language, *choices}:
            return language
        if self.tags and language in (self.tags.langs or ()):
            raise SettingError(
                f"the model has no {side} language {language} until it is trained on it; "
                f"--{side}-lang can be {listed(choices)}."
            )
        raise SettingError(
            f"the model has no {side} language {language}; --{side}-lang can be {listed(choices, language)}."
        )


def listed(choices: Sequence[str], near: str = "") -> str:
    """Of a long list, those that are most like `near`."""
    if len(choices) <= MOST_LISTED:
        return ", ".join(choices)
    nearest = get_close_matches(near, choices, MOST_LISTED, 0) if near else choices
    return f"{', '.join(nearest[:MOST_LISTED])} or {len(choices) - MOST_LISTED} others"


def task_name(task: dict[str, Any]) -> str | None:
    return task.get("task") or task.get("_name")


def refuse_bos(task: dict[str, Any]) -> None:
    """`Tags` cannot say so, and the model would be given other input than it has learnt."""
    if task_name(task) in MBART_TASKS and task.get("prepend_bos"):
        raise SettingError("moe_transformer does not support --prepend-bos; train without it.")


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(each) if isinstance(each, list) else each for key, each in values.items()}


def _names(value: Any) -> tuple[str, ...]:
    return tuple(value.split(",") if isinstance(value, str) else value or ())


def _only(side: str, choices: Sequence[str]) -> str:
    if len(unique := list(dict.fromkeys(choices))) != 1:
        named = " or ".join(unique) if len(unique) <= MOST_LISTED else listed(unique)
        raise SettingError(f"give --{side}-lang ({side}_lang in Python): {named}.")
    return choices[0]
