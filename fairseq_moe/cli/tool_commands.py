"""The subcommands that work on checkpoints. Each imports its tool only when it runs."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from fairseq_moe.settings import PRECISIONS, REPAIR_STEPS
from fairseq_moe.tools.output import require_no_input

Run = Callable[..., Any]


def tool(module: str, function: str) -> Run:
    def run(user_dir: str | None = None, **arguments: Any) -> Any:
        if user_dir:
            if arguments.get("output"):
                require_no_input(arguments["output"], Path(user_dir).rglob("*.py"))
            with redirect_stdout(sys.stderr):  # Standard output is for the result.
                import_module("fairseq.utils").import_user_module(Namespace(user_dir=user_dir))
        return getattr(import_module(f"fairseq_moe.tools.{module}"), function)(**arguments)

    return run


def _upcycle(moe_flags: list[str], **arguments: Any) -> None:
    parser = ArgumentParser("fairseq-moe upcycle", argument_default=SUPPRESS, allow_abbrev=False)
    parser.add_argument(
        "checkpoint", type=Path
    )  # Only this parser can tell it from a flag's value.
    import_module("fairseq_moe.flags.declared").add_flags(parser)
    tool("upcycle", "upcycle")(**arguments, **vars(parser.parse_args(moe_flags)))


def add_tool_commands(commands: Any) -> None:
    def command(name: str, help: str, run: Run) -> ArgumentParser:
        parser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        parser.add_argument("--output", type=Path, required=True, help="where to write")
        parser.add_argument("--force", action="store_true", help="replace an existing output")
        parser.set_defaults(run=run)
        return parser

    def reads_data(parser: ArgumentParser, takes_text: bool = False) -> ArgumentParser:
        parser.add_argument("checkpoint", type=Path)
        parser.add_argument(
            "--data", type=Path, required=not takes_text, help="the model's binarised data"
        )
        parser.add_argument("--subset", default="valid", help="the split to measure on (valid)")
        parser.add_argument("--lang-pair", help="measure on this pair alone, such as en-de")
        parser.add_argument("--user-dir", help="the folder of a custom router")
        return parser

    pack = command("pack", "write the small file to hand over", tool("pack", "pack"))
    pack.add_argument("checkpoint", type=Path)
    pack.add_argument(
        "--precision", choices=PRECISIONS, help="of the stored matrices (as they are)"
    )
    pack.add_argument("--user-dir", help="the folder of a custom router")

    average = command("average", "take the mean of several checkpoints", tool("average", "average"))
    average.add_argument("checkpoints", type=Path, nargs="+")

    upcycle = command("upcycle", "give a dense checkpoint experts", _upcycle)
    upcycle.usage = "%(prog)s CHECKPOINT --output OUTPUT [--force] [--data DATA] [MoE flags]"
    upcycle.epilog = "It also takes the model's MoE flags, such as --moe-expert-count 8."
    upcycle.set_defaults(moe_flags=[])

    prune = reads_data(
        command(
            "prune",
            "keep the experts that matter most, and repair the model",
            tool("prune", "prune"),
        ),
        takes_text=True,
    )
    prune.add_argument("--keep", type=int, required=True, help="experts to keep in each layer")
    help = "in place of --data: raw files, as for prepare"
    prune.add_argument("--validpref", metavar="PREFIX", help=help)
    help = "raw files to repair on (the train split of --data, or else the validation text)"
    prune.add_argument("--trainpref", metavar="PREFIX", help=help)
    help = "steps to fit each layer, and then to distil; 0 only drops experts (%(default)s)"
    prune.add_argument("--repair-steps", type=int, default=REPAIR_STEPS, metavar="N", help=help)

    extend = command("extend", "add languages, and pieces for them", tool("extend", "extend"))
    extend.add_argument("checkpoint", type=Path)
    extend.add_argument("--languages", nargs="+", required=True, help="such as cs or cs,sk")
    help = "learn each one's pieces from PREFIX.LANG and PREFIX.PAIR.LANG, plain or .gz"
    extend.add_argument("--trainpref", metavar="PREFIX", help=help)
    extend.add_argument("--vocab-size", type=int, help="at most this many pieces for each (4000)")
    extend.add_argument("--like", metavar="LANG", help="start the new tags from this one's (all)")

    source = command(
        "import", "convert from Meta's fork or Hugging Face", tool("convert", "import_model")
    )
    source.add_argument("source", type=Path, help="a Hugging Face folder, or NAME-shared.pt")

    export = command("export", "write a Hugging Face folder", tool("convert", "export_model"))
    export.add_argument("checkpoint", type=Path)

    for parser in (pack, average, upcycle, source, export):
        help = "the data folder, for a model that does not hold its dictionaries"
        parser.add_argument("--data", type=Path, help=help)

    report = reads_data(
        command("report", "show how the experts are used", tool("report", "report"))
    )
    report.add_argument(
        "--json", dest="as_json", action="store_true", help="write numbers, not a page"
    )
