"""The subcommands over `fairseq_moe.tools`. Each imports its tool only when it runs."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from fairseq_moe.cli.next_steps import next_steps
from fairseq_moe.tools.output import require_no_input

Run = Callable[..., Any]


def _tool(module: str, function: str) -> Run:
    def run(user_dir: str | None = None, **arguments: Any) -> Any:
        if user_dir:
            require_no_input(arguments["output"], Path(user_dir).rglob("*.py"))
            import_module("fairseq.utils").import_user_module(Namespace(user_dir=user_dir))
        return getattr(import_module(f"fairseq_moe.tools.{module}"), function)(**arguments)

    return run


def _prepare(source_lang: str, target_lang: list[str], destdir: Path, **arguments: Any) -> None:
    targets = ",".join(target_lang).split(",")
    prefixes = {
        split: prefix
        for split in ("train", "valid", "test")
        if (prefix := arguments.pop(f"{split}pref"))
    }
    longest = _tool("prepare", "prepare")(
        source_lang=source_lang,
        target_langs=targets,
        prefixes=prefixes,
        destdir=destdir,
        **arguments,
    )
    print(next_steps(destdir, source_lang, targets, set(prefixes), longest))


def _upcycle(moe_flags: list[str], **arguments: Any) -> None:
    parser = ArgumentParser("fairseq-moe upcycle", argument_default=SUPPRESS, allow_abbrev=False)
    parser.add_argument(
        "checkpoint", type=Path
    )  # Only this parser can tell it from a flag's value.
    import_module("fairseq_moe.plugin.config.flags").add_flags(parser)
    _tool("upcycle", "upcycle")(**arguments, **vars(parser.parse_args(moe_flags)))


def add_tool_commands(commands: Any) -> None:
    def command(name: str, help: str, run: Run, output: str = "--output") -> ArgumentParser:
        parser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        parser.add_argument(output, type=Path, required=True, help="where to write")
        parser.add_argument("--force", action="store_true", help="replace an existing output")
        parser.set_defaults(run=run)
        return parser

    def reads_data(parser: ArgumentParser) -> ArgumentParser:
        parser.add_argument("checkpoint", type=Path)
        parser.add_argument("--data", type=Path, required=True, help="the model's binarised data")
        parser.add_argument("--subset", default="valid", help="the split to measure on (valid)")
        parser.add_argument("--lang-pair", help="measure on this pair alone, such as en-de")
        parser.add_argument("--user-dir", help="the folder of a custom router")
        return parser

    prepare = command(
        "prepare", "turn parallel text into a fairseq data folder", _prepare, "--destdir"
    )
    prepare.add_argument("--source-lang", "-s", required=True)
    prepare.add_argument("--target-lang", "-t", nargs="+", required=True, help="one or several")
    for split in ("train", "valid", "test"):
        help = f"the {split} files are PREFIX.LANG, plain or .gz"
        prepare.add_argument(
            f"--{split}pref", metavar="PREFIX", required=split == "train", help=help
        )
    prepare.add_argument(
        "--vocab-size",
        type=int,
        default=8000,
        help="at most this many pieces, beside 256 for bytes (8000)",
    )

    average = command(
        "average", "take the mean of several checkpoints", _tool("average", "average")
    )
    average.add_argument("checkpoints", type=Path, nargs="+")

    upcycle = command("upcycle", "give a dense checkpoint experts", _upcycle)
    upcycle.usage = "%(prog)s CHECKPOINT --output OUTPUT [--force] [--data DATA] [MoE flags]"
    upcycle.epilog = "It also takes the model's MoE flags, such as --moe-expert-count 8."
    upcycle.set_defaults(moe_flags=[])

    prune = reads_data(
        command("prune", "keep the experts that matter most", _tool("prune", "prune"))
    )
    prune.add_argument("--keep", type=int, required=True, help="experts to keep in each layer")

    source = command(
        "import", "convert from Meta's fork or Hugging Face", _tool("convert", "import_model")
    )
    source.add_argument("source", type=Path, help="NAME-shared.pt, or an NLLB-MoE folder")

    export = command(
        "export", "write a Hugging Face NLLB-MoE folder", _tool("convert", "export_model")
    )
    export.add_argument("checkpoint", type=Path)

    for parser in (average, upcycle, source, export):
        help = "the data folder, for a model that does not hold its dictionaries"
        parser.add_argument("--data", type=Path, help=help)

    report = reads_data(
        command("report", "show how the experts are used", _tool("report", "report"))
    )
    report.add_argument(
        "--json", dest="as_json", action="store_true", help="write numbers, not a page"
    )
