"""A card as the files of whichever of transformers' tokenizers places its tags as the model does."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq_moe.checkpoints.card import ALL_TARGETS, Card
from fairseq_moe.checkpoints.hugging_face import vocabulary
from fairseq_moe.checkpoints.hugging_face.formats import write_json
from fairseq_moe.checkpoints.hugging_face.tokenizer_json import tokenizer_json
from fairseq_moe.checkpoints.hugging_face.vocabulary import spelling
from fairseq_moe.text.dictionaries import SPECIAL_SYMBOLS
from fairseq_moe.text.languages import Tags
from fairseq_moe.text.pieces import PIECES_FILE, Tokeniser

FILES = "tokenizer*.json", "*.spm", "*/*.spm", PIECES_FILE
SPECIAL_TOKENS = dict(
    zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIAL_SYMBOLS, strict=True)
)


def write_tokenizers(card: Card, folder: Path, longest: int) -> None:
    """A language with pieces of its own gets a folder of its name."""
    assert card.dictionaries
    tags = card.languages.tags
    theirs = {tags.symbol(name): spelling(tags, name) for name in tags.langs or ()} if tags else {}
    words = [theirs.get(symbol, symbol) for symbol in card.dictionaries.target]
    ids = {word: index for index, word in enumerate(words)}
    write_json(ids, folder / vocabulary.VOCABULARY)
    if card.tokeniser is None:
        return
    others = dict(card.other_tokenisers)
    files = {
        name: vocabulary.TARGET_PIECES
        if name == ALL_TARGETS
        else f"{name}/{vocabulary.SOURCE_PIECES}"
        for name in others
    }
    described = {"languages": asdict(card.languages), "tokenisers": files, "words": words}
    write_json(described, folder / vocabulary.LANGUAGES)
    sides = {"": (card.tokeniser, others.pop(ALL_TARGETS, card.tokeniser))}
    for language, (source, target) in (
        sides | {n: (own, own) for n, own in others.items()}
    ).items():
        (place := folder / language).mkdir(exist_ok=True)
        (place / vocabulary.SOURCE_PIECES).write_bytes(source.model)
        (place / vocabulary.TARGET_PIECES).write_bytes(target.model)
        if not has_a_tokenizer(tags):
            continue
        settings = _write_files(place, ids, tags, source, target) | SPECIAL_TOKENS
        if tags and language and "src_lang" in settings:
            settings["src_lang"] = spelling(tags, language)
        settings |= {
            "additional_special_tokens": list(theirs.values()),
            "model_max_length": longest,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        write_json(settings, place / "tokenizer_config.json")


def has_a_tokenizer(tags: Tags | None) -> bool:
    if tags is None or tags.lang_tok_after_eos:
        return True
    lacks_the_target = tags.encoder_langtok == "src" and not tags.decoder_langtok
    return not (tags.lang_tok_replacing_bos_eos or lacks_the_target)


def _is_m2m(tags: Tags, tokeniser: Tokeniser | None) -> bool:
    is_foreign = tokeniser is not None and not tokeniser.normalises
    return is_foreign and list(tags.langs or ()) == vocabulary.M2M_LANGUAGES


def _write_files(
    folder: Path, ids: dict[str, int], tags: Tags | None, source: Tokeniser, target: Tokeniser
) -> dict[str, Any]:
    """It returns the tokenizer's settings. A fast one must have an id for each piece."""
    tag_tokens = [spelling(tags, name) for name in tags.langs or ()] if tags else []
    if tags and tags.encoder_langtok == "src":
        if _is_m2m(tags, source):
            # It numbers its languages after its vocabulary.
            words = {token: index for token, index in ids.items() if index < ids[tag_tokens[0]]}
            write_json(words, folder / vocabulary.VOCABULARY)
            (folder / PIECES_FILE).write_bytes(source.model)
            return {"tokenizer_class": "M2M100Tokenizer"}
        settings: dict[str, Any] = {"tokenizer_class": "NllbTokenizerFast", "mask_token": None}
        settings |= {"src_lang": tag_tokens[0], "legacy_behaviour": tags.lang_tok_after_eos}
    elif source.normalises and source == target:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    else:
        write_json(ids, folder / vocabulary.VOCABULARY)
        return {"tokenizer_class": "MarianTokenizer"}
    special = sorted([*SPECIAL_SYMBOLS, *tag_tokens], key=ids.__getitem__)
    write_json(tokenizer_json(source, ids, special), folder / "tokenizer.json")
    return settings


def example(card: Card, folder: Path) -> str:
    """Python that translates with the folder."""
    languages = card.languages
    tags, text, options = languages.tags, "A dog runs.", ""
    if tags:
        first_pair = languages.some_pairs.split(",")[0].split("-")
        source, target = (spelling(tags, language) for language in first_pair)
        target_id = f'translate.tokenizer.convert_tokens_to_ids("{target}")'
        if tags.encoder_langtok == "src":
            names = first_pair if _is_m2m(tags, card.tokeniser) else (source, target)
            options = ', src_lang="{}", tgt_lang="{}"'.format(*names)
            if tags.lang_tok_after_eos:
                options += f", forced_bos_token_id=None, decoder_start_token_id={target_id}"
        else:
            text = f"{target} {text}" if tags.encoder_langtok else text
            options = f", forced_bos_token_id={target_id}" * tags.decoder_langtok
    reminders = "".join(
        f"\n# To translate from {name}, give pipeline tokenizer={str(folder / name)!r}."
        for name, _ in card.other_tokenisers
        if name != ALL_TARGETS
    )
    return (
        "from transformers import pipeline\n"
        f'translate = pipeline("translation", {str(folder)!r})\n'
        f'print(translate("{text}"{options})){reminders}'
    )
