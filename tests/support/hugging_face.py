"""Small folders of each kind, made by transformers' own classes and tokenizers."""

import json
import math
import random

import sentencepiece
import torch
import transformers as hf

from fairseq_moe.cli.grammar import corpus

PAIRS = sorted(corpus({"train": 400})["train"], key=lambda pair: len(pair.german) > 40)
ENGLISH, GERMAN = [pair.english for pair in PAIRS], [pair.german for pair in PAIRS]
LINES = [*ENGLISH[:4], "Ｗide  ﬁsh\u00a0and\tcafe\u0301 ☃☃ läuft."]  # noqa: RUF001
RUNS = [letter * 2 for letter in "αβγδεζηθ"]  # As in OPUS, words that are no pieces.
LONGEST = 64
SIZES = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "ffn_dim": 24, "attention_heads": 2, "layerdrop": 0}.items()
} | {"d_model": 16, "max_position_embeddings": LONGEST, "init_std": 0.4, "scale_embedding": True}

# Each kind's names for English and German.
KINDS = {
    "nllb": ("eng_Latn", "deu_Latn"),
    "nllb-moe": ("eng_Latn", "deu_Latn"),
    "m2m": ("en", "de"),
    "mbart-50": ("en_XX", "de_DE"),
    "mbart-25": ("en_XX", "de_DE"),
    "marian": ("en", "de"),
    "marian-multi": ("en", "deu"),
}


def learn(path, lines, model_type):
    options = {"vocab_size": 150, "hard_vocab_limit": False, "minloglevel": 2}
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type=model_type, **options
        )
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def vocabulary(path, tokens):
    path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return str(path)


def _tokenizer(kind, scratch):
    one, other, words = scratch / "one.model", scratch / "other.model", scratch / "words.json"
    if kind.startswith("marian"):
        pieces = sorted({*learn(one, ENGLISH, "unigram"), *learn(other, GERMAN, "unigram")})
        tags = [">>fra<<", ">>deu<<"] * (kind == "marian-multi")
        tokens = vocabulary(
            words, ["</s>", "<unk>", *pieces[:9], *tags, *pieces[9:], *RUNS, "<pad>"]
        )
        return hf.MarianTokenizer(str(one), str(other), tokens, None, "en", "de")
    pieces = learn(one, ENGLISH + GERMAN, "unigram" if "mbart" in kind else "bpe")
    if kind == "m2m":
        random.Random(0).shuffle(pieces)
        tokens = vocabulary(words, ["<s>", "<pad>", "</s>", "<unk>", *pieces[2:]])
        return hf.M2M100Tokenizer(tokens, str(one))
    by_kind = {"mbart-50": hf.MBart50Tokenizer, "mbart-25": hf.MBartTokenizer}
    return by_kind.get(kind, hf.NllbTokenizer)(str(one))


def make(kind, folder, **saving):
    """A random model that writes only pieces, and ends some sentences."""
    torch.manual_seed(0)
    (scratch := folder.with_name(f"{folder.name}-parts")).mkdir()
    tokenizer = _tokenizer(kind, scratch)
    rows = max(tokenizer.get_vocab().values()) + 1
    if kind == "m2m":  # Its languages, and some spare rows.
        rows = tokenizer.encoder_size + 100 + 8
    if kind.startswith("marian"):
        ids = {"pad_token_id": rows - 1, "decoder_start_token_id": rows - 1}
        model = hf.MarianMTModel(hf.MarianConfig(rows, activation_function="swish", **ids, **SIZES))
        model.final_logits_bias.normal_()
    elif "mbart" in kind:
        model = hf.MBartForConditionalGeneration(hf.MBartConfig(rows, **SIZES))
    elif kind == "nllb-moe":
        steps = {"encoder_sparse_step": 1, "decoder_sparse_step": 2, "num_experts": 11}
        model = hf.NllbMoeForConditionalGeneration(hf.NllbMoeConfig(rows, **steps, **SIZES))
    else:
        model = hf.M2M100ForConditionalGeneration(hf.M2M100Config(rows, **SIZES))
    words = model.get_input_embeddings().weight.data
    for index in range(rows):
        token = tokenizer.convert_ids_to_tokens(index) if index < len(tokenizer) else "<>"
        if token != "</s>" and (token in tokenizer.all_special_tokens or token[0] in "<>_"):
            words[index] = 0.05 * torch.randn(words.size(1))
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def inputs(kind, tokenizer, line):
    """For the model, and what more its `generate` needs."""
    source, target = KINDS[kind]
    if kind.startswith("marian"):
        return tokenizer(f">>{target}<< " * ("multi" in kind) + line, return_tensors="pt"), {}
    tokenizer.src_lang = source
    tag = tokenizer.convert_tokens_to_ids(f"__{target}__" if kind == "m2m" else target)
    name = "decoder_start_token_id" if kind == "mbart-25" else "forced_bos_token_id"
    start = {"decoder_start_token_id": tokenizer.eos_token_id}
    return tokenizer(line, return_tensors="pt"), start | {name: tag}


def greedy(kind, model, tokenizer, lines=LINES):
    """As long as ours may be, and like ours never empty or padded."""
    options = {"num_beams": 1, "max_new_tokens": LONGEST - 1, "min_new_tokens": 1}
    options["suppress_tokens"] = [tokenizer.pad_token_id]
    found, plainly = [], {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    for line in lines:
        given, more = inputs(kind, tokenizer, line)
        ids = model.generate(**given, **options, **more)[0]
        found.append(
            tokenizer.decode(ids[1 + ("forced_bos_token_id" in more) :], **plainly).strip()
        )
    return found


@torch.no_grad()
def bits_for_each_word(kind, model, tokenizer, sources, targets):
    losses = []
    for source, target in zip(sources, targets, strict=True):
        given, more = inputs(kind, tokenizer, source)
        tokenizer.tgt_lang = KINDS[kind][1]
        words = tokenizer(text_target=target, add_special_tokens=False).input_ids
        start = list(more.values()) or [tokenizer.pad_token_id]
        ids = torch.tensor([*start, *words, tokenizer.eos_token_id])
        logits = model(**given, decoder_input_ids=ids[None, :-1]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
    return torch.cat(losses).mean().item() / math.log(2)
