"""Repairs of fairseq. They serve every architecture."""

# First, because the start-up hook imports modules of this package when fairseq has loaded.
import fairseq  # noqa: F401
