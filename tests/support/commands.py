"""Runs fairseq's real commands, each in its own process."""

import json
import multiprocessing
import os
import re
import shlex
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
USER_DIR = ROOT / "user_dir"
BIN = Path(sys.executable).parent

# Forking a server that has imported fairseq, but not the plugin, saves seconds a command.
# That import can start CUDA, after which a fork cannot use it.
PROCESSES = multiprocessing.get_context("spawn" if "gpu" in sys.argv else "forkserver")
multiprocessing.set_forkserver_preload(["fairseq_cli.train", "torch._dynamo"])

PAIRS = "en-de,en-fr,en-cs"
SMALL = """--encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 32 --encoder-ffn-embed-dim 48
    --encoder-attention-heads 2 --decoder-attention-heads 2 --share-all-embeddings"""
MOE = f"""--arch moe_transformer_tiny {SMALL} --moe-expert-count 4
    --criterion moe_label_smoothed_cross_entropy"""
STOCK = f"--arch transformer {SMALL} --criterion label_smoothed_cross_entropy"
SMALL_LM = """--task language_modeling --tokens-per-sample 64 --decoder-layers 2 --decoder-embed-dim 32
    --decoder-input-dim 32 --decoder-output-dim 32 --decoder-ffn-embed-dim 48 --decoder-attention-heads 2"""
LM_ARCH = "--arch moe_transformer_lm"
MOE_LM = f"{LM_ARCH} {SMALL_LM} --moe-expert-count 4 --criterion moe_label_smoothed_cross_entropy"
STOCK_LM = f"--arch transformer_lm {SMALL_LM} --criterion label_smoothed_cross_entropy"
TRAINING = """--optimizer adam --lr 0.005 --max-tokens 400 --no-epoch-checkpoints --num-workers 0
    --log-format json --log-interval 1"""


@dataclass
class Result:
    code: int
    output: str

    def logs(self, tag):
        lines = [
            line for line in self.output.splitlines() if re.search(rf"[ \[]{tag}\b[^{{]*{{\"", line)
        ]
        return [json.loads(line[line.index("{") :]) for line in lines]

    @property
    def json(self):
        """What a command has printed after its warnings."""
        return json.loads(self.output[self.output.index("{\n") :])

    def series(self, key="loss"):
        return [float(log[key]) for log in self.logs("train_inner") if key in log]

    def rows(self, prefix):
        """The fields of fairseq-generate's lines with that prefix, by sentence."""
        rows = [line.split("\t") for line in self.output.splitlines() if line[:2] == f"{prefix}-"]
        return [row[1:] for row in sorted(rows, key=lambda row: int(row[0][2:]))]

    @property
    def texts(self):
        """The translations, with their pieces joined."""
        return [text for _, text in self.rows("D")]

    @property
    def translations(self):
        return [text for _, text in self.rows("H")]


def _run_in_child(command, arguments, folder, cwd, prepare):
    os.chdir(cwd or folder)
    output = os.open(Path(folder, "output"), os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(os.open(Path(folder, "input"), os.O_RDONLY), 0)
    sys.stdin = os.fdopen(0)
    sys.argv = [f"fairseq-{command}", *arguments]
    try:
        prepare and prepare()
        if command == "moe":
            import_module("fairseq_moe.cli.main").main()
        else:
            import_module(f"fairseq_cli.{command}").cli_main()
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


def start(command, flags, stdin="", cwd=None, prepare=None):
    """Start a command, and return a function that waits for its Result."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "input").write_text(stdin)
    arguments = (command, shlex.split(flags), folder.name, cwd, prepare)
    process = PROCESSES.Process(target=_run_in_child, args=arguments)
    process.start()

    def wait(timeout=240, check=True):
        process.join(timeout)
        process.kill()
        with folder:
            result = Result(process.exitcode, Path(folder.name, "output").read_text())
        assert result.code is not None, f"timed out:\n{result.output[-3000:]}"
        assert not check or result.code == 0, result.output[-3000:]
        return result

    return wait


def run(command, flags, check=True, **options):
    return start(command, flags, **options)(check=check)


def training_flags(data, folder, flags, model=MOE):
    return f"{data} --user-dir {USER_DIR} --save-dir {folder} {model} {TRAINING} {flags}"


def train(data, folder, flags, model=MOE, **options):
    return run("train", training_flags(data, folder, flags, model), **options)


def run_ranks(command, flags, ranks, check=True, prepare=None):
    """The Result of each gloo rank. A rank that hangs fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        flags += f""" --cpu --distributed-world-size {ranks} --distributed-no-spawn
            --distributed-init-method file://{folder}/store --distributed-rank"""
        waits = [
            start(command, f"{flags} {rank}", prepare=partial(_be_a_rank, rank, prepare))
            for rank in range(ranks)
        ]
        results = [wait(timeout=90, check=False) for wait in waits]
    failures = [result.output[-900:] for result in results if result.code]
    assert not (check and failures), "\n".join(failures)
    return results


def _be_a_rank(rank, prepare):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    import_module("torch").set_num_threads(1)
    prepare and prepare(rank)


def generate(data, checkpoint, flags="", **options):
    flags = f"{data} --user-dir {USER_DIR} --path {checkpoint} --max-len-b 30 {flags}"
    return run("generate", flags + " --num-workers 0", **options)


def hydra_train(data, folder, name, overrides, **options):
    flags = f"""--config-dir configs --config-name {name} task.data={data} dataset.max_tokens=100
        checkpoint.save_dir={folder} common.log_format=json common.log_interval=1
        optimization.max_update=2 optimization.update_freq=[1] dataset.num_workers=0
        dataset.disable_validation=true hydra.job_logging.handlers.file.filename={folder}/log
        {overrides}"""
    return run("hydra_train", flags, cwd=ROOT, **options)


def tool(flags, **options):
    return run("moe", flags, **options)


def refusal(flags, output):
    """The one sentence with which `fairseq-moe` stops, leaving nothing behind."""
    before = set(output.parent.iterdir())
    result = tool(f"{flags} {output}", check=False)
    assert result.code == 1 and set(output.parent.iterdir()) == before
    (line,) = result.output.splitlines()
    assert line.startswith("error: ")
    return line


def divergences(output):
    """Those that `prune` has printed: after dropping, and after each repair."""
    return list(map(float, re.findall(r"divergence (nan|[\d.]+\d)", output)))


def error_of(result):
    """The sentence with which a fairseq command has stopped."""
    last_line = result.output.splitlines()[-1]
    assert result.code == 1 and last_line.startswith("error: "), result.output[-2000:]
    assert "Traceback" not in result.output
    return last_line


def interactive(data, checkpoint, lines, flags="", **options):
    flags = f"{data} --user-dir {USER_DIR} --path {checkpoint} --max-len-b 30 {flags}"
    return run("interactive", flags, stdin="".join(f"{line}\n" for line in lines), **options)
