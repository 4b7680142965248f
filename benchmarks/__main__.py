"""Prints each benchmark as a Markdown table. Run it on an otherwise idle machine."""

from argparse import ArgumentParser
from pathlib import Path

from benchmarks import layer, training
from benchmarks.plot import plot_speeds

PARTS = ("training", "scaling", "layer")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=training.CASES, help="of the training table")
    parser.add_argument("--plot", type=Path, help="draw the training table in this file")
    args = parser.parse_args()
    if "training" in args.only:
        speeds = training.run(args.cases)
        if args.plot:
            plot_speeds(speeds, "stock dense", args.plot)
    if "scaling" in args.only:
        training.run_scaling()
    if "layer" in args.only:
        layer.run()


main()
