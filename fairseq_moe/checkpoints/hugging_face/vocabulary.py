"""A folder's tokeniser, vocabulary and languages, as a card."""

import re
from pathlib import Path
from typing import Any

from fairseq_moe.checkpoints.card import ALL_TARGETS, Card
from fairseq_moe.checkpoints.hugging_face.formats import WITH_EXPERTS, read_json
from fairseq_moe.errors import InputError, require_file
from fairseq_moe.text.dictionaries import SPECIAL_SYMBOLS, Dictionaries
from fairseq_moe.text.languages import Languages, Tags
from fairseq_moe.text.pieces import PIECES_FILE, Tokeniser

SOURCE_PIECES, TARGET_PIECES, VOCABULARY = "source.spm", "target.spm", "vocab.json"
LANGUAGES = "fairseq_moe.json"
"""`export` writes what no file of transformers says: the directions, and where the tags go."""

# These tokenizers have their languages in their code.
M2M_LANGUAGES = """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga
    gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn
    mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk
    ur uz vi wo xh yi yo zh zu""".split()  # noqa: SIM905
MBART_LANGUAGES = """ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ
    ko_KR lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR
    he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN
    th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI""".split()  # noqa: SIM905
BUILT_IN = {
    "M2M100Tokenizer": [f"__{language}__" for language in M2M_LANGUAGES],
    "MBartTokenizer": [*MBART_LANGUAGES[:25], "<mask>"],
    "MBart50Tokenizer": [*MBART_LANGUAGES, "<mask>"],
    "NllbTokenizer": [],
    "MarianTokenizer": [],
}
MOST_SPARE_ROWS = 16
NLLB_LAST = "<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>"
CODE = re.compile(r"[a-z]{2,3}_[A-Z]\w+")
TAG = re.compile(r"__(\w+)__|>>(\w+)<<")

Tokens = dict[int, str]


def has_tokeniser(folder: Path, config: dict[str, Any]) -> bool:
    """0.1.0 exported pieces and a vocabulary, but did not say how they are used."""
    described = any((folder / name).exists() for name in (LANGUAGES, "tokenizer_config.json"))
    has_pieces = any((folder / name).is_file() for name in (PIECES_FILE, SOURCE_PIECES))
    return has_pieces and (described or config["model_type"] != WITH_EXPERTS)


def read_card(folder: Path, config: dict[str, Any], rows: int) -> Card:
    """Its dictionaries are in the folder's order, for a model with so many embeddings."""
    tokeniser = Tokeniser.of_folder(folder) or Tokeniser.read(folder / SOURCE_PIECES)
    if exported := read_json(folder / LANGUAGES, is_optional=True):
        tokens = dict(enumerate(exported["words"]))
        languages, files = Languages.from_plain(exported["languages"]), exported["tokenisers"]
    else:
        settings = read_json(folder / "special_tokens_map.json", is_optional=True)
        own = read_json(folder / "tokenizer_config.json", is_optional=True)
        settings |= {key: value for key, value in own.items() if value}
        kind = _kind(folder, config, settings, rows - len(tokeniser.pieces))
        tokens, languages = _published(folder, kind, settings, tokeniser)
        files = {ALL_TARGETS: TARGET_PIECES} if kind == "MarianTokenizer" else {}
    for file in files.values():
        require_file(folder / file)
    symbols = _symbols(folder, tokens, languages.tags, rows)
    others = tuple((name, Tokeniser.read(folder / file)) for name, file in files.items())
    return Card(
        languages=languages,
        dictionaries=Dictionaries(symbols, symbols),
        tokeniser=tokeniser,
        other_tokenisers=others,
    )


def _kind(folder: Path, config: dict[str, Any], settings: dict[str, Any], spare_rows: int) -> str:
    usual = {
        "marian": "MarianTokenizer",
        "mbart": "MBart50Tokenizer" if spare_rows > len(MBART_LANGUAGES) else "MBartTokenizer",
        "m2m_100": "M2M100Tokenizer" if (folder / VOCABULARY).exists() else "NllbTokenizer",
        WITH_EXPERTS: "NllbTokenizer",
    }
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    kind = str(named or usual.get(config["model_type"], "BartTokenizer")).removesuffix("Fast")
    if kind not in BUILT_IN or settings.get("language_codes") == "wmt21":
        raise InputError(f"{folder} has a {kind}, which is not its model's usual tokeniser.")
    for name in filter(settings.get, ("legacy_behaviour", "separate_vocabs")):
        raise InputError(f"the tokeniser of {folder} has {name}, so it cannot be imported.")
    return kind


def _published(
    folder: Path, kind: str, settings: dict[str, Any], tokeniser: Tokeniser
) -> tuple[Tokens, Languages]:
    if kind in ("MarianTokenizer", "M2M100Tokenizer"):
        tokens = {index: token for token, index in read_json(folder / VOCABULARY).items()}
    else:
        tokens = dict(enumerate((*SPECIAL_SYMBOLS, *tokeniser.pieces[3:])))
    added = _added_tokens(folder, settings, BUILT_IN[kind], tokens)
    names = {index: _language_of(token) for index, token in added.items()}
    for token in (added[index] for index in names if not names[index]):
        if token != "<mask>":
            raise InputError(
                f"the tokeniser of {folder} has the added word {token!r}, which no piece spells."
            )
    if kind == "MarianTokenizer":
        return tokens | added, _marian_languages(tokens | added, settings)
    if not (langs := tuple(filter(None, (names[index] for index in sorted(names))))):
        raise InputError(f"{folder} does not name its languages; add its tokenizer.json.")
    tags = (
        Tags.of_mbart(langs, "multilingual")
        if kind == "MBartTokenizer"
        else Tags(langs, "src", True)
    )
    return tokens | added, Languages((), langs, tags)


def _added_tokens(
    folder: Path, settings: dict[str, Any], built_in: list[str], tokens: Tokens
) -> Tokens:
    """Those that no file numbers follow the others, in the order of their list."""
    numbered = {
        each["content"]: each["id"]
        for each in read_json(folder / "tokenizer.json", is_optional=True).get("added_tokens", ())
    }
    numbered |= read_json(folder / "added_tokens.json", is_optional=True)
    numbered |= {
        each["content"]: int(n) for n, each in settings.get("added_tokens_decoder", {}).items()
    }
    listed = settings.get("additional_special_tokens", ())
    named = [*built_in, *(each if isinstance(each, str) else each["content"] for each in listed)]
    ids = dict(
        zip(dict.fromkeys(named), range(len(tokens), len(tokens) + len(named)), strict=False)
    )
    ids |= {token: index for token, index in numbered.items() if token not in built_in}
    known = set(tokens.values())
    return {index: token for token, index in ids.items() if token not in known}


def _language_of(token: str) -> str | None:
    tag = TAG.fullmatch(token)
    return tag[1] or tag[2] if tag else token if CODE.fullmatch(token) else None


def _marian_languages(tokens: Tokens, settings: dict[str, Any]) -> Languages:
    """A model for several targets reads one's tag first."""
    source, target = (
        name if re.fullmatch(r"\w+", name := settings.get(f"{side}_lang", "")) else placeholder
        for side, placeholder in (("source", "src"), ("target", "tgt"))
    )
    targets = tuple(tag[2] for token in tokens.values() if (tag := TAG.fullmatch(token)) and tag[2])
    if len(targets) < 2:
        return Languages((f"{source}-{target}",), (target,))
    pairs = tuple(f"{source}-{each}" for each in targets if each != source)
    return Languages(pairs, targets, Tags(tuple(dict.fromkeys((*targets, source))), "tgt"))


def spelling(tags: Tags, language: str) -> str:
    """Of its tag in a folder. A short code alone would be found within words."""
    if tags.encoder_langtok != "src":
        return f">>{language}<<"
    return language if CODE.fullmatch(language) else f"__{language}__"


def _symbols(folder: Path, tokens: Tokens, tags: Tags | None, rows: int) -> tuple[str, ...]:
    last = max(index for index, token in tokens.items() if token != "<mask>")
    is_filled = rows - last <= MOST_SPARE_ROWS or rows % 64 == 0
    if last >= rows or len(tokens) <= last or not is_filled:
        raise InputError(
            f"the tokeniser of {folder} has {len(tokens):,} words, and its model {rows:,}; "
            "use the model's own tokeniser."
        )
    ours = {spelling(tags, name): tags.symbol(name) for name in tags.langs or ()} if tags else {}
    # A dictionary file cannot hold a line break, and no normalised text has one.
    named = {
        n: ours.get(token, token) for n, token in tokens.items() if not re.search("[\r\n]", token)
    }
    if rows == 256_206 and named.get(rows - 4) == "__zul_Latn__":
        named |= dict(enumerate(NLLB_LAST, rows - len(NLLB_LAST)))
    return tuple(named.get(index, f"madeupword{index}") for index in range(rows))
