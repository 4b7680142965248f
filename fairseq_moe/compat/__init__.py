"""Repairs of fairseq 0.12.2 for today's Python and torch. They serve every architecture."""
