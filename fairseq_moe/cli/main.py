"""Parses the command line. It imports nothing heavy, so that `--help` answers at once."""

from argparse import ArgumentParser
from pathlib import Path

from fairseq_moe.cli.demo import run_demo
from fairseq_moe.cli.paths import CONFIG_DIR, USER_DIR


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="fairseq-moe", description="Mixture-of-Experts translation models for fairseq."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    path = commands.add_parser("path", help="print the folder to give --user-dir")
    path.add_argument("--configs", action="store_true", help="print the folder of recipes instead")
    path.set_defaults(run=lambda args: print(CONFIG_DIR if args.configs else USER_DIR))

    demo = commands.add_parser("demo", help="train and score a small model on a synthetic corpus")
    demo.add_argument("--output", type=Path, help="keep the data and the model in this new folder")
    demo.set_defaults(run=lambda args: run_demo(args.output))
    return parser


def main() -> None:
    args = build_parser().parse_args()
    args.run(args)
