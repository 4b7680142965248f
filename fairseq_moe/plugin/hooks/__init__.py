"""The patches that act for our models alone."""
