"""What the benchmarks share: fresh processes, synthetic corpora and tables."""

import multiprocessing
import os
import shlex
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data.indexed_dataset import make_builder

from fairseq_moe.cli.paths import USER_DIR

# Importing fairseq can start CUDA, after which a fork cannot use it.
PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(["fairseq_cli.train", "torch._dynamo"])

SIZES = {
    "tiny": (4, 128, 256, 4),
    "odd": (3, 200, 520, 5),
    "iwslt": (6, 512, 1024, 4),
    "base": (6, 512, 2048, 8),
}
SPECIAL_WORDS, EOS = 4, 2


def size_flags(size: str) -> str:
    names = ("layers", "embed-dim", "ffn-embed-dim", "attention-heads")
    return " ".join(
        f"--{side}-{name} {value}"
        for side in ("encoder", "decoder")
        for name, value in zip(names, SIZES[size], strict=True)
    )


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no measurement inherits another's memory or caches."""
    with ProcessPoolExecutor(1, PROCESSES, _silence) as pool:
        return pool.submit(function, *arguments).result()


def _silence() -> None:
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def fairseq(command: str, flags: str, log: Path | None = None) -> None:
    """Run a fairseq command in this process."""
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    user_dir = "common.user_dir" if command == "hydra_train" else "--user-dir"
    sys.argv = [f"fairseq-{command}", *shlex.split(flags), f"{user_dir}={USER_DIR}"]
    import_module(f"fairseq_cli.{command}").cli_main()
    sys.stdout.flush()


def write_corpus(
    folder: Path, vocabulary: int, length: int, sentences: int, split: str = "train"
) -> None:
    """Binarised random text: Zipf-distributed words, and lengths that vary around `length`."""
    rng = np.random.default_rng(0)
    words = vocabulary - SPECIAL_WORDS
    frequencies = 1 / np.arange(1, words + 1)
    source_lengths = rng.normal(length, length / 4, sentences)
    for language, lengths in (
        ("en", source_lengths),
        ("de", source_lengths * rng.normal(1, 0.1, sentences)),
    ):
        (folder / f"dict.{language}.txt").write_text("".join(f"w{i} 1\n" for i in range(words)))
        sizes = lengths.clip(2, 1000).astype(int) - 1
        text = rng.choice(words, sizes.sum(), p=frequencies / frequencies.sum()) + SPECIAL_WORDS
        builder = make_builder(f"{folder}/{split}.en-de.{language}.bin", "mmap", vocabulary)
        for sentence in np.split(text, sizes.cumsum()[:-1]):
            builder.add_item(torch.from_numpy(np.append(sentence, EOS)))
        builder.finalize(f"{folder}/{split}.en-de.{language}.idx")


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def intercept(owner: object, name: str) -> Callable[[Callable], None]:
    """For the rest of this process, `owner.name` calls the decorated function with the original."""

    def install(wrapper: Callable) -> None:
        original = getattr(owner, name)
        setattr(
            owner, name, wraps(original)(lambda *args, **named: wrapper(original, *args, **named))
        )

    return install
