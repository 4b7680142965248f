"""`fairseq-moe pack`."""

from pathlib import Path, PurePath

from fairseq_moe.checkpoints.data_paths import FILE_FLAGS
from fairseq_moe.checkpoints.file import Checkpoint, int8_if_it_is
from fairseq_moe.errors import InputError
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import as_moe_checkpoint, in_our_flags
from fairseq_moe.tools.output import new_output


def pack(
    checkpoint: Path,
    output: Path,
    precision: str | None = None,
    data: Path | None = None,
    force: bool = False,
) -> None:
    """The model and its card, without the state, the settings and the paths of its training."""
    with new_output(output, force, *inputs_of([checkpoint], data)) as draft:
        source = Checkpoint.read(checkpoint, widen_experts=False)
        flags = in_our_flags(source)
        complete_card(source, data)
        if source.card.dictionaries is None:
            raise InputError(f"{checkpoint} does not hold its dictionaries; give --data.")
        source.card.require_fitting_tokeniser(data or checkpoint)
        packed = as_moe_checkpoint(source, flags, checkpoint)
        _forget_paths(packed)
        packed.write(draft, precision or int8_if_it_is(checkpoint))
    sizes = (f"{path.stat().st_size / 1e6:,.1f} MB" for path in (output, checkpoint))
    print("{}: {}, from {}".format(output, *sizes))


def _forget_paths(checkpoint: Checkpoint) -> None:
    """A file's name is enough to find it in a data folder."""
    task = checkpoint.settings("task")
    task |= {name: PurePath(task[name]).name for name in FILE_FLAGS if task.get(name)}
    task["data"] = "."
    if checkpoint.card.tokeniser and checkpoint.settings("bpe").get("_name") == "sentencepiece":
        checkpoint.cfg["bpe"] = None
    bpe = checkpoint.settings("bpe")
    bpe |= {
        key: PurePath(value).name
        for key, value in bpe.items()
        if isinstance(value, str) and "/" in value
    }
