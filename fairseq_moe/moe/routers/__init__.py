"""The choices of `--moe-router`, which this file lists in order."""

from fairseq_moe.moe.routers import linear, cosine, hashed, balanced, expert_choice  # noqa: F401, I001
