"""Teaches a pruned model to act like the whole one again."""
