"""A Multi30k recipe in a folder: its data, its models and their translations."""

import filecmp
import re
import shlex
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import torch

from benchmarks import multi30k
from benchmarks.side_by_side import run_side_by_side
from fairseq_moe import Translator
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.cli.paths import CONFIG_DIR, USER_DIR
from fairseq_moe.errors import InputError
from fairseq_moe.kernels import hardware
from fairseq_moe.text.languages import Pair
from fairseq_moe.text.parallel import ParallelText
from fairseq_moe.tools.average import average
from fairseq_moe.tools.output import new_output
from fairseq_moe.tools.prepare import prepare
from fairseq_moe.tools.prune import prune


@dataclass(frozen=True)
class Recipe:
    corpus: multi30k.Corpus
    pairs: tuple[Pair, ...]
    baseline: str
    """Overrides that give a dense model at least as many active parameters."""
    segmented: bool = False
    """Whether the text comes tokenised and in BPE pieces."""


RECIPES = {
    "multi30k_en_de": Recipe(
        multi30k.SEGMENTED, (("en", "de"),), "+model.encoder_ffn_embed_dim=392", segmented=True
    ),
    "multi30k_multilingual": Recipe(
        multi30k.RAW,
        tuple(permutations(("en", "de", "fr", "cs"), 2)),
        "+model.encoder_ffn_embed_dim=528",
    ),
}
SEGMENTED_SEARCH = "--beam 5 --lenpen 2 --max-len-a 2 --max-len-b 10 --batch-size 128 --remove-bpe"


@dataclass(frozen=True)
class Experiment:
    name: str
    folder: Path

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.name]

    def prefix(self, split: str) -> str:
        return str(self.folder / "corpus" / self.recipe.corpus.prefixes[split])

    def path(self, model: str) -> Path:
        return self.folder / f"{model}.pt"

    def hold_settings(self, overrides: list[str]) -> None:
        """A folder's checkpoints must belong to the run that is asked for."""
        recipe = (CONFIG_DIR / f"{self.name}.yaml").read_text()
        settings = "\n".join([recipe, self.recipe.baseline, *overrides])
        path = self.folder / "settings.txt"
        if not any(self.folder.rglob("*.pt")):
            path.write_text(settings)
        elif not path.exists() or path.read_text() != settings:
            raise InputError(f"{self.folder} holds a run with other settings; change --work-dir.")

    def binarise(self) -> None:
        data, prefixes = self.folder / "data-bin", self.recipe.corpus.prefixes
        if data.exists():
            return
        if not self.recipe.segmented:
            prepare(list(self.recipe.pairs), {s: self.prefix(s) for s in ("train", "valid")}, data)
            return
        splits = " ".join(f"--{split}pref corpus/{name}" for split, name in prefixes.items())
        with new_output(data, False, folder_of=("*",)) as draft:
            flags = f"-s en -t de --joined-dictionary {splits} --destdir {shlex.quote(str(draft))}"
            run_side_by_side(self.folder, "preprocess", {"preprocess": flags})

    def train(self, models: list[str], overrides: list[str]) -> None:
        """Each of "dense" and "moe" ends as the mean of the checkpoints that its run keeps."""
        paths = shlex.join(["--config-dir", str(CONFIG_DIR), f"common.user_dir='{USER_DIR}'"])
        flags = f"""--config-name {self.name} {paths} task.data=data-bin {_hardware_overrides()}
            common.log_format=json distributed_training.distributed_world_size=1"""
        shared = [word for word in overrides if "moe_freq" not in word]
        own = {
            "moe": overrides,
            "dense": [*self.recipe.baseline.split(), *shared, "model.moe_freq=0"],
        }
        unfinished = {
            model: f"{flags} {shlex.join(own[model])} checkpoint.save_dir={model}"
            for model in models
            if not self.path(model).exists()
        }
        run_side_by_side(self.folder, "hydra_train", unfinished)
        for model in unfinished:
            last = self.folder / model / "checkpoint_last.pt"
            epochs = sorted(last.parent.glob("checkpoint[0-9]*.pt"))
            earlier = [path for path in epochs if not filecmp.cmp(path, last, shallow=False)]
            average([*earlier, last], self.path(model))

    def pruned(self, divisor: int, pair: Pair | None = None) -> str:
        """The name of the MoE model with that share of its experts, for `pair` or for all."""
        keep = Checkpoint.read(self.path("moe")).settings()["moe_expert_count"] // divisor
        direction = "-".join(pair) if pair else None
        name = f"{keep}-experts-{direction}" if direction else f"{keep}-experts"
        if not self.path(name).exists():
            data = self.folder / "data-bin"
            prune(self.path("moe"), data, keep, self.path(name), lang_pair=direction)
        return name

    def text(self, split: str, pair: Pair) -> tuple[list[str], list[str]]:
        """The sources and their references."""
        lines = list(ParallelText.find(self.prefix(split), *pair))
        return [line[0] for line in lines], [line[1].replace("@@ ", "") for line in lines]

    def translate(self, model: str, split: str, pairs: tuple[Pair, ...]) -> dict[Pair, list[str]]:
        if not self.recipe.segmented:
            translator = Translator(self.path(model), compile=True)
            return {
                pair: translator.translate(self.text(split, pair)[0], *pair, split=False)
                for pair in pairs
            }
        flags = f"""data-bin --user-dir {shlex.quote(str(USER_DIR))} --path {model}.pt
            --gen-subset {split} {SEGMENTED_SEARCH} --results-path {model}"""
        run_side_by_side(self.folder, "generate", {"generate": flags})
        output = (self.folder / model / f"generate-{split}.txt").read_text("utf-8")
        by_number = dict(re.findall(r"^D-(\d+)\t\S+\t(.*)$", output, re.M))
        return {pairs[0]: [by_number[str(number)] for number in range(len(by_number))]}


def _hardware_overrides() -> str:
    if torch.cuda.is_available():
        return "common.fp16=true"
    return f"common.bf16={hardware.NATIVE_BF16} dataset.num_workers=0"
