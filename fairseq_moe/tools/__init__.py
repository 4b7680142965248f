"""The subcommands of `fairseq-moe`, as functions from files to files."""
