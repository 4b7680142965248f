"""The commands that train on, and translate, a prepared folder."""

import shlex
from pathlib import Path

from fairseq_moe.text.scoring import sacrebleu_tokeniser

USER_DIR = '--user-dir "$(fairseq-moe path)"'
POSITIONS, TRAINING_TOKENS, DECODING_TOKENS = 1024, 2048, 12_000


def next_steps(
    folder: Path, source: str, targets: list[str], splits: set[str], longest: int
) -> str:
    """`longest` is the most tokens in a validation or test sentence."""
    data, longest = shlex.quote(str(folder)), longest + 1  # With a language tag.
    pair = task = f"--source-lang {source} --target-lang {targets[0]}"
    if len(targets) > 1:
        pairs = ",".join(f"{source}-{target}" for target in targets)
        task = f"--task translation_multi_simple_epoch --lang-pairs {pairs} --encoder-langtok tgt --decoder-langtok"
    subset = next(split for split in ("test", "valid", "train") if split in splits)
    tokeniser = sacrebleu_tokeniser(targets[0])
    training = {
        "--valid-subset train --disable-validation": "valid" not in splits,
        f"--max-source-positions {longest} --max-target-positions {longest}": longest > POSITIONS,
        f"--max-tokens-valid {longest}": longest > TRAINING_TOKENS,
    }
    scoring = {
        f"--sacrebleu-tokenizer {tokeniser}": tokeniser != "13a",
        f"--max-tokens {longest}": longest > DECODING_TOKENS,
    }
    return f"""
Train:
  fairseq-train {data} {USER_DIR} \\
    {task} \\
    --arch moe_transformer_tiny --share-all-embeddings --encoder-normalize-before --decoder-normalize-before \\
    --criterion moe_label_smoothed_cross_entropy --label-smoothing 0.1 \\
    --optimizer adam --adam-betas 0.9,0.98 --lr 0.003 --lr-scheduler inverse_sqrt \\
    --warmup-updates 400 --max-tokens {TRAINING_TOKENS} --max-epoch 10{_needed(training)}

Translate and score:
  fairseq-generate {data} {USER_DIR} {pair} \\
    --path checkpoints/checkpoint_last.pt --gen-subset {subset} \\
    --remove-bpe sentencepiece --scoring sacrebleu{_needed(scoring)}"""


def _needed(flags: dict[str, bool]) -> str:
    return "".join(f" \\\n    {words}" for words, needed in flags.items() if needed)
