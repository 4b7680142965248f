"""The folder for fairseq's `--user-dir`."""

import fairseq_moe.plugin  # noqa: F401
