"""fairseq's transformer, with its parameter names, computed on real tokens only."""
