"""Holds the installed `--user-dir` folder and nothing else.

fairseq puts that folder's parent at the front of `sys.path`, so a sibling would shadow
installed modules.
"""
