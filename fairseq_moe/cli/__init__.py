"""The `fairseq-moe` command."""
