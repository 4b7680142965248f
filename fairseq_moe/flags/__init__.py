"""From a model's flags, by their flat names, to its typed config."""
