"""Lets fairseq 0.12.2 and hydra 1.0 start on today's Python.

Both use dataclass instances as field defaults, which Python 3.11 refuses unless they are hashable,
hydra finds its plugins through an import API that Python 3.12 removed, and its parser imports
`typing.io`, which Python 3.13 removed. Once fairseq has loaded, the hook imports `compat.early`.

The commands import fairseq before they read `--user-dir`, so setup.py installs this file as a
top-level module that a .pth file runs in every Python process. It must import nothing until
fairseq or hydra is asked for.
"""

import sys

PACKAGES = ("fairseq", "hydra")
# Both import omegaconf first, which tells on them where another finder (pytest's) loads them.
TRIGGERS = (*PACKAGES, "omegaconf")


class _PluginWalker:
    """Stands in for `pkgutil`, and for the importers that it yields, inside hydra's plugin scan."""

    @classmethod
    def walk_packages(cls, **options: object) -> list[tuple[type, str, bool]]:
        import pkgutil

        return [(cls, name, is_package) for _, name, is_package in pkgutil.walk_packages(**options)]  # type: ignore[arg-type]

    @classmethod
    def find_module(cls, name: str) -> type:
        return cls

    @staticmethod
    def load_module(name: str) -> object:
        __import__(name)
        return sys.modules[name]


def _repair_as_they_load() -> None:
    import dataclasses
    import os
    import typing

    sys.modules.setdefault("typing.io", typing)

    process_class = dataclasses._process_class  # type: ignore[attr-defined]

    def process_and_repair(cls: type, *args: object, **kwargs: object) -> object:
        result = process_class(cls, *args, **kwargs)
        if result.__module__.partition(".")[0] in PACKAGES and result.__hash__ is None:
            result.__hash__ = object.__hash__
        if cls.__module__ == "hydra.core.plugins":  # The first moment at which we see that module.
            sys.modules[cls.__module__].pkgutil = _PluginWalker  # type: ignore[attr-defined]
            # On Python 3.10 and later, hydra hides an error by failing to shorten its traceback.
            os.environ.setdefault("HYDRA_FULL_ERROR", "1")
        return result

    dataclasses._process_class = process_and_repair  # type: ignore[attr-defined]


def _with_early_repairs(spec):  # type: ignore[no-untyped-def]  # Types would need imports.
    if spec is not None and spec.loader is not None:
        execute = spec.loader.exec_module

        def execute_and_repair(module: object) -> None:
            execute(module)
            __import__("fairseq_moe.compat.early")

        spec.loader.exec_module = execute_and_repair
    return spec


class _ImportWatcher:
    """A finder that finds nothing itself: it notices the first import of either package."""

    repaired = searching = False

    @classmethod
    def find_spec(cls, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name in TRIGGERS and not cls.repaired:
            cls.repaired = True
            _repair_as_they_load()
        if name != "fairseq" or cls.searching:
            return None
        from importlib.util import find_spec

        cls.searching = True  # So that the other finders answer.
        try:
            return _with_early_repairs(find_spec(name))
        finally:
            cls.searching = False


def install() -> None:
    if _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)
