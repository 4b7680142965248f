"""The commands that train on a prepared folder, and use the model."""

from itertools import count
from pathlib import Path
from shlex import quote

from fairseq_moe.text.languages import Pair

POSITIONS, TRAINING_TOKENS = 1024, 2048
FINE_TUNING = 0.064  # The learning rate times the width, since a wider model needs smaller steps.
NEW_MODEL = [
    "--arch moe_transformer_tiny --share-all-embeddings",
    "--encoder-normalize-before --decoder-normalize-before",
]
TAGS = "--task translation_multi_simple_epoch --encoder-langtok tgt --decoder-langtok"


def next_steps(
    folder: Path,
    pairs: list[Pair],
    prefixes: dict[str, str],
    model: Path | None,
    longest: int,
    multilingual: bool,
    width: int | None,
) -> str:
    """`longest` is the most tokens in a validation or test sentence, and `width` that of `model`."""
    steps, names = {}, ",".join(map("-".join, pairs))
    if "train" in prefixes:
        saves = _new_folder(folder)
        steps["Train"] = _training(
            folder, saves, pairs, "valid" in prefixes, model, longest + 1, multilingual, width
        )
        chosen = saves / f"checkpoint_{'best' if 'valid' in prefixes else 'last'}.pt"
        model = saves / "model.pt"
        steps["Pack"] = f"fairseq-moe pack {quote(str(chosen))} --output {quote(str(model))}"
    path, (source, target) = quote(str(model)), pairs[0]
    if prefix := prefixes.get("test") or prefixes.get("valid"):
        steps["Score"] = (
            f"fairseq-moe evaluate {path} --testpref {quote(prefix)} --lang-pairs {names}"
        )
    steps["Translate what you type"] = f"fairseq-moe translate {path} -s {source} -t {target}"
    return "".join(f"\n{title}:\n  {command}\n" for title, command in steps.items())


def _new_folder(data: Path) -> Path:
    """fairseq would resume any run that it found there."""
    folders = (data / f"checkpoints{f'-{number}' * (number > 1)}" for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _training(
    data: Path,
    saves: Path,
    pairs: list[Pair],
    validates: bool,
    model: Path | None,
    longest: int,
    multilingual: bool,
    width: int | None,
) -> str:
    rate = FINE_TUNING / width if width else 0.003
    if multilingual:
        names = ",".join(map("-".join, pairs))
        task = [f"--lang-pairs {names}", "--sampling-method temperature", *[TAGS] * (not model)]
    else:
        task = ["--source-lang {} --target-lang {}".format(*pairs[0])]
    needed = {
        "--valid-subset train --disable-validation": not validates,
        f"--max-source-positions {longest} --max-target-positions {longest}": longest > POSITIONS,
        f"--max-tokens-valid {longest}": longest > TRAINING_TOKENS,
    }
    lines = [
        f'fairseq-train {quote(str(data))} --user-dir "$(fairseq-moe path)"',
        f"--save-dir {quote(str(saves))}",
        *task,
        *([f"--finetune-from-model {quote(str(model))}"] if model else NEW_MODEL),
        "--criterion moe_label_smoothed_cross_entropy --label-smoothing 0.1",
        f"--optimizer adam --adam-betas 0.9,0.98 --lr {rate:.2g}",
        f"--lr-scheduler inverse_sqrt --warmup-updates 400 --max-tokens {TRAINING_TOKENS} --max-epoch 10",
        *(words for words, wanted in needed.items() if wanted),
    ]
    return " \\\n    ".join(lines)
