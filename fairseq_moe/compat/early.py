"""What the start-up hook adds once fairseq is imported, for programs that read `--user-dir` late.

`fairseq-hydra-train` reads it after launching its ranks, and fairseq's scripts never do.
"""

from fairseq_moe.checkpoints import allow_list  # noqa: F401
from fairseq_moe.compat import torchrun
from fairseq_moe.compat.patching import REGISTRY

REGISTRY.apply(torchrun)
