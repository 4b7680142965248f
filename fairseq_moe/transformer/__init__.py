"""The model, in plain torch. It has the parameter names of fairseq's, and skips padding."""
