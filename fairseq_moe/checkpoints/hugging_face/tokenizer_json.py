"""A SentencePiece model as the `tokenizer.json` of a fast tokenizer, with a dictionary's ids."""

from base64 import b64encode
from typing import Any

from sentencepiece import sentencepiece_model_pb2 as proto

from fairseq_moe.text.coding import EOS, UNK
from fairseq_moe.text.pieces import WORD_START, Tokeniser

HIDDEN = "\t"  # No normalised text has it.
NEVER = -1e9  # The score of a token that is no piece.


def tokenizer_json(tokeniser: Tokeniser, ids: dict[str, int], special: list[str]) -> dict[str, Any]:
    model = proto.ModelProto.FromString(tokeniser.model)
    spaces = {"type": "Replace", "pattern": {"String": WORD_START}, "content": " "}
    unhiding = {"type": "Replace", "pattern": {"String": HIDDEN}, "content": ""}
    stripping = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    first = "always" if model.normalizer_spec.add_dummy_prefix else "never"
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **plain} for token in special
        ],
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(tokeniser, model)},
        "pre_tokenizer": {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": first},
        "model": _model(model, ids) | {"byte_fallback": model.trainer_spec.byte_fallback},
        "post_processor": _ending(),
        "decoder": {
            "type": "Sequence",
            "decoders": [unhiding, spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, stripping],
        },
    }


def _normalizers(tokeniser: Tokeniser, model: Any) -> list[dict[str, Any]]:
    def replacing(pattern: str, content: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}

    steps = []
    if tokeniser.normalises:
        steps += [replacing("\\A\ufeff", ""), {"type": "NFC"}, replacing("[\\s\x1c-\x1f]", " ")]
    if table := model.normalizer_spec.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()})
    return [*steps, replacing(r"\A +| +\z", ""), replacing(" {2,}", " ")]


def _model(model: Any, ids: dict[str, int]) -> dict[str, Any]:
    scores = {
        each.piece: each.score
        for each in model.pieces
        if each.type in (each.NORMAL, each.USER_DEFINED) and each.piece in ids
    }
    if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
        vocabulary = [(token, scores.get(token, NEVER)) for token in ids]
        return {"type": "Unigram", "vocab": vocabulary, "unk_id": UNK}
    # SentencePiece joins any two neighbours that make a piece, the best piece first.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    if model.trainer_spec.byte_fallback:  # Another tokeniser's character must be spelt in bytes.
        ids = {
            token + HIDDEN * (len(token) == 1 and token not in scores): n
            for token, n in ids.items()
        }
    return {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": "<unk>", "fuse_unk": True}


def _ending() -> dict[str, Any]:
    end = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, end],
        "pair": [first, second, end],
        "special_tokens": {"</s>": {"id": "</s>", "ids": [EOS], "tokens": ["</s>"]}},
    }
