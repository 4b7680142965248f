"""The tools on a made-up model in NLLB-MoE's layout, with 5.4 billion parameters.

It needs Linux, and 65 GB of disk in the temporary folder.
"""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import sentencepiece
import torch
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2 as proto
from transformers import NllbMoeConfig, NllbMoeForConditionalGeneration
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

from benchmarks import harness
from fairseq_moe.cli.grammar import corpus

ROWS, PIECES, SHARD_NUMBERS = 256_206, 256_000, 2**29
PAIR = "eng_Latn-deu_Latn"
TRANSLATE = "-s eng_Latn -t deu_Latn --input two.txt --output translated.txt --force"
# Each command, and the file or folder that it is the last to read.
COMMANDS = {
    "import theirs --output fp32.pt": "theirs",
    f"translate fp32.pt {TRANSLATE}": None,
    "pack fp32.pt --precision bf16 --output bf16.pt": "fp32.pt",
    f"translate bf16.pt {TRANSLATE}": None,
    f"prune bf16.pt --validpref text --lang-pair {PAIR} --keep 16 --repair-steps 0 --output pruned.pt": None,
}


def write_weights(folder: Path) -> int:
    config = NllbMoeConfig(ROWS, encoder_ffn_dim=3072, decoder_ffn_dim=3072)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = dict(NllbMoeForConditionalGeneration(config).named_parameters())
    shard, files = {}, {}
    for number, (name, like) in enumerate(shapes.items(), 1):
        centre = float("norm.weight" in name)
        shard[name] = torch.empty(like.shape).uniform_(centre - 0.03, centre + 0.03)
        if sum(map(torch.numel, shard.values())) > SHARD_NUMBERS or number == len(shapes):
            save_file(shard, folder / (file := f"model-{number:05}.safetensors"))
            files, shard = files | dict.fromkeys(shard, file), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sum(map(torch.numel, shapes.values()))


def write_text(root: Path, folder: Path) -> None:
    """With a tokeniser for it, filled up with pieces that no text has."""
    pairs = corpus({"valid": 500})["valid"]
    sides = [pair.english for pair in pairs], [pair.german for pair in pairs]
    for language, lines in zip(PAIR.split("-"), sides, strict=True):
        (root / f"text.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (root / "two.txt").write_text("\n".join(sides[0][:2]) + "\n")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sides[0] + sides[1]),
        model_prefix=str(root / "pieces"),
        model_type="bpe",
        vocab_size=300,
        minloglevel=2,
    )
    model = proto.ModelProto.FromString((root / "pieces.model").read_bytes())
    for index in range(len(model.pieces), PIECES):
        model.pieces.add(piece=f"\u2581#{index}", score=-index)
    (folder / "sentencepiece.bpe.model").write_bytes(model.SerializeToString())
    settings = {"additional_special_tokens": FAIRSEQ_LANGUAGE_CODES}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def measure(command: str, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak in GB of the memory that no file backs."""
    start, peak = time.perf_counter(), 0
    words = [sys.executable, "-m", "fairseq_moe.cli", *shlex.split(command)]
    with subprocess.Popen(words, cwd=folder, stdout=sys.stderr) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if "RssAnon" in line)])
            time.sleep(0.02)
    assert process.returncode == 0, command
    return time.perf_counter() - start, peak * 1024 / 1e9


def run() -> None:
    with TemporaryDirectory() as name:
        (folder := Path(name, "theirs")).mkdir()
        write_text(folder.parent, folder)
        count = harness.in_new_process(write_weights, folder)
        harness.print_header(f"{count:,} parameters", "Seconds", "Private GB")
        for command, spent in COMMANDS.items():
            seconds, peak = measure(command, folder.parent)
            harness.print_row(f"`{command}`", f"{seconds:.0f}", f"{peak:.2f}")
            if spent:
                (shutil.rmtree if Path(name, spent).is_dir() else Path.unlink)(Path(name, spent))
