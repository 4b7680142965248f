"""The subcommands that read raw text."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from fairseq_moe.cli.next_steps import next_steps
from fairseq_moe.cli.tool_commands import tool
from fairseq_moe.errors import SettingError
from fairseq_moe.settings import PRECISIONS
from fairseq_moe.text.languages import Pair, parse_pairs, spelt_for_fairseq, split_names

SPLITS = ("train", "valid", "test")


def _pairs(source: str | None, targets: list[str] | None, pairs: list[str] | None) -> list[Pair]:
    if source and targets and not pairs:
        names = split_names(targets)
        pairs = [f"{spelt_for_fairseq(source)}-{spelt_for_fairseq(name)}" for name in names]
    elif source or targets:
        pairs = None
    if parsed := parse_pairs(pairs or []):
        return parsed
    raise SettingError("give either --source-lang with --target-lang, or --lang-pairs.")


def _prepare(destdir: Path, model: Path | None, **arguments: Any) -> None:
    pairs = _pairs(*map(arguments.pop, ("source_lang", "target_lang", "lang_pairs")))
    prefixes = {split: prefix for split in SPLITS if (prefix := arguments.pop(f"{split}pref"))}
    run = tool("prepare", "prepare")
    prepared = run(pairs=pairs, prefixes=prefixes, destdir=destdir, model=model, **arguments)
    print(next_steps(destdir, pairs, prefixes, model, *prepared), end="")


def add_text_commands(commands: Any) -> None:
    def command(name: str, help: str, run: Any) -> ArgumentParser:
        parser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        parser.set_defaults(run=run)
        return parser

    prepare = command("prepare", "turn parallel text into a fairseq data folder", _prepare)
    prepare.add_argument("--source-lang", "-s")
    prepare.add_argument("--target-lang", "-t", nargs="+", help="one or several")
    prepare.add_argument("--lang-pairs", nargs="+", help="in place of those two: en-de,de-en,fr-de")
    for split in SPLITS:
        help = f"the {split} files are PREFIX.LANG or PREFIX.PAIR.LANG, plain or .gz"
        prepare.add_argument(f"--{split}pref", metavar="PREFIX", help=help)
    prepare.add_argument("--destdir", type=Path, required=True, help="where to write")
    help = "at most this many pieces, beside 256 for bytes (8000)"
    prepare.add_argument("--vocab-size", type=int, help=help)
    prepare.add_argument("--model", type=Path, help="use this model's vocabulary")

    translate = command(
        "translate", "translate raw text, line by line", tool("translate", "translate")
    )
    translate.add_argument("model", type=Path)
    translate.add_argument("--source-lang", "-s", help="needed if the model reads several")
    translate.add_argument("--target-lang", "-t", help="needed if the model writes several")
    translate.add_argument("--input", type=Path, help="plain or .gz (standard input)")
    translate.add_argument("--output", type=Path, help="where to write (standard output)")
    help = "do not split a line into sentences"
    translate.add_argument("--no-split", dest="split", action="store_false", help=help)

    evaluate = command("evaluate", "score models in each direction", tool("evaluate", "evaluate"))
    evaluate.add_argument("models", type=Path, nargs="+", help="each is compared with the first")
    help = "the raw files, as for prepare"
    evaluate.add_argument("--testpref", metavar="PREFIX", required=True, help=help)
    evaluate.add_argument("--lang-pairs", nargs="+", help="such as en-de,de-en (the first model's)")
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    for parser in (prepare, translate):
        parser.add_argument("--force", action="store_true", help="replace an existing output")
    for parser in (translate, evaluate):
        parser.add_argument("--beam", type=int, default=5, help="hypotheses to keep (5)")
        parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="(fp32)")
        parser.add_argument("--device", help="such as cpu or cuda:1 (a GPU if there is one)")
        parser.add_argument("--workers", type=int, help="searches at once on a CPU (by its cores)")
        help = "translate faster, after a compilation that is cached on disk"
        parser.add_argument("--compile", action="store_true", help=help)
        parser.add_argument("--user-dir", help="the folder of a custom router")
