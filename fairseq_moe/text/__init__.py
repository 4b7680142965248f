"""Raw text to pieces and back, and the languages of a model."""
