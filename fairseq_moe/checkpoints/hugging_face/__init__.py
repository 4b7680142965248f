"""Reads and writes the folders of Hugging Face's transformers. It runs none of their code."""
