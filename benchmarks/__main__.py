"""Prints each benchmark as a Markdown table. Run it on an otherwise idle machine."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import (
    decoding,
    engines,
    interfaces,
    large,
    layer,
    operations,
    parallel,
    text_commands,
    tools,
    training,
    training_costs,
)
from benchmarks.plot import plot_speeds

PARTS = (
    "operations",
    "training",
    "shares",
    "compiled",
    "precision",
    "scaling",
    "layer",
    "engines",
    "decoding",
    "trained",
    "parallel",
    "interfaces",
    "tools",
    "large",
    "text",
)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=training.CASES, help="of the training table")
    parser.add_argument("--plot", type=Path, help="draw the fp32 training cases in this file")
    parser.add_argument("--trained", type=Path, help="a folder with data-bin, moe.pt and dense.pt")
    parser.add_argument("--model", type=Path, help="also time the text commands with this model")
    parser.add_argument("--testpref", help="and these raw files")
    args = parser.parse_args()
    if "operations" in args.only:
        operations.run()
    if "training" in args.only:
        speeds = training.run(args.cases)
        if args.plot:
            fp32 = {
                name: row
                for name, row in speeds.items()
                if training.CASES[name].precision == "fp32"
            }
            plot_speeds(fp32, "stock dense", args.plot)
    if "shares" in args.only:
        training_costs.run_shares(args.cases)
    if "compiled" in args.only:
        training_costs.run_compiled(args.cases)
    if "precision" in args.only:
        training.run_precisions()
    if "scaling" in args.only:
        training.run_scaling()
    if "layer" in args.only:
        layer.run()
    if "engines" in args.only:
        engines.run()
    if "decoding" in args.only:
        decoding.run()
    if "trained" in args.only and args.trained:
        with TemporaryDirectory() as folder:
            models = decoding.trained_models(args.trained, Path(folder))
            engines.run_trained(models)
            decoding.run_trained(models)
    if "parallel" in args.only:
        parallel.run()
    if "interfaces" in args.only:
        interfaces.run()
    if "tools" in args.only:
        tools.run()
    if "large" in args.only:
        large.run()
    if "text" in args.only and args.model:
        text_commands.run(args.model, args.testpref)


main()
