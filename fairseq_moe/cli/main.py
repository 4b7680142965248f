"""Parses the command line. It imports nothing heavy, so that `--help` answers at once."""

import logging
import os
import signal
import sys
from argparse import ArgumentParser
from pathlib import Path

from fairseq_moe.cli.demo import run_demo
from fairseq_moe.cli.paths import CONFIG_DIR, USER_DIR
from fairseq_moe.cli.text_commands import add_text_commands
from fairseq_moe.cli.tool_commands import add_tool_commands
from fairseq_moe.errors import InputError, SettingError


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="fairseq-moe", description="Mixture-of-Experts translation models for fairseq."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    path = commands.add_parser("path", help="print the folder to give --user-dir")
    path.add_argument("--configs", action="store_true", help="print the folder of recipes instead")
    path.set_defaults(run=lambda configs: print(CONFIG_DIR if configs else USER_DIR))

    demo = commands.add_parser("demo", help="train and score a small model on a synthetic corpus")
    demo.add_argument("--output", type=Path, help="keep the data and the model in this new folder")
    demo.set_defaults(run=run_demo)

    add_text_commands(commands)
    add_tool_commands(commands)
    return parser


def main() -> None:
    parser = build_parser()
    parsed, others = parser.parse_known_args()
    arguments = vars(parsed)
    if "moe_flags" in arguments:
        arguments["moe_flags"] = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    logging.getLogger("fairseq").setLevel(logging.WARNING)
    try:
        arguments.pop("run")(**arguments)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (InputError, SettingError, OSError) as error:
        sys.exit(f"error: {error}")
