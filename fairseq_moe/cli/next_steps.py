"""The commands that train on, and translate, a prepared folder."""

import shlex
from pathlib import Path

USER_DIR = '--user-dir "$(fairseq-moe path)"'


def next_steps(folder: Path, source: str, targets: list[str], splits: set[str]) -> str:
    data = shlex.quote(str(folder))
    task = f"--source-lang {source} --target-lang {targets[0]}"
    pair = task
    if len(targets) > 1:
        pairs = ",".join(f"{source}-{target}" for target in targets)
        task = f"--task translation_multi_simple_epoch --lang-pairs {pairs} --encoder-langtok tgt --decoder-langtok"
        pair = f"{task} {pair}"
    unvalidated = "" if "valid" in splits else " --valid-subset train --disable-validation"
    subset = next(split for split in ("test", "valid", "train") if split in splits)
    return f"""
Train:
  fairseq-train {data} {USER_DIR} \\
    {task} \\
    --arch moe_transformer_tiny --share-all-embeddings --encoder-normalize-before --decoder-normalize-before \\
    --criterion moe_label_smoothed_cross_entropy --label-smoothing 0.1 \\
    --optimizer adam --adam-betas 0.9,0.98 --lr 0.003 --lr-scheduler inverse_sqrt \\
    --warmup-updates 400 --max-tokens 2048 --max-epoch 10{unvalidated}

Translate and score:
  fairseq-generate {data} {USER_DIR} \\
    {pair} \\
    --path checkpoints/checkpoint_last.pt --gen-subset {subset} --remove-bpe sentencepiece --scoring sacrebleu"""
