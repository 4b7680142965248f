"""From flags, a recipe or a checkpoint's settings to the typed config."""
