"""The one way in which this package changes fairseq.

A module declares its patches with `around` and `Substitute`. Nothing changes until `REGISTRY`
applies that module.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_ABSENT = object()


@dataclass(frozen=True, eq=False)
class Around:
    owner: Any
    name: str
    wrapper: Function
    """Takes the function that it wraps, then that function's arguments, defaults included."""


@dataclass(frozen=True, eq=False)
class Substitute:
    """Gives a name of some modules or classes another value."""

    owners: tuple[Any, ...]
    name: str
    value: Any


class Overlay:
    """A `Substitute` for a module: the same but for some names."""

    def __init__(self, module: ModuleType, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


Patch = Around | Substitute


def around(owner: object, name: str) -> Callable[[Function], Around]:
    return lambda wrapper: Around(owner, name, wrapper)


class Registry:
    def __init__(self) -> None:
        self.patches: list[Patch] = []
        """In the order of application. Of two that wrap one function, the later is outside."""
        self._originals: dict[tuple[Any, str], Any] = {}

    def apply(self, *modules: ModuleType) -> None:
        """Add the patches that these modules declare. Repeating it changes nothing."""
        declared = (value for module in modules for value in vars(module).values())
        self.patches += [p for p in declared if isinstance(p, Patch) and p not in self.patches]
        self._install()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """fairseq as it was shipped."""
        self._restore()
        try:
            yield
        finally:
            self._install()

    def _install(self) -> None:
        self._restore()
        wrappers: dict[tuple[Any, str], list[Function]] = {}
        for patch in self.patches:
            if isinstance(patch, Substitute):
                for owner in patch.owners:
                    self._set(owner, patch.name, patch.value)
            else:
                wrappers.setdefault((patch.owner, patch.name), []).append(patch.wrapper)
        for (owner, name), chain in wrappers.items():
            self._set(owner, name, _wrapped(inspect.getattr_static(owner, name), chain))

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._originals[owner, name] = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

    def _restore(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            _put_back(owner, name, original)


REGISTRY = Registry()


def _wrapped(original: Any, wrappers: list[Function]) -> Any:
    """One function with the signature of `original`, which runs the last wrapper first."""
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_wrapped(original.__func__, wrappers))
    signature = inspect.signature(original)
    for wrapper in wrappers:
        _require_fit(wrapper, signature, original)

    def caller(inner: Function, wrapper: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return wrapper(inner, *bound.args, **bound.kwargs)

        return call

    function = original
    for wrapper in wrappers:
        function = caller(function, wrapper)
    return wraps(original, updated=())(function)


def _require_fit(wrapper: Function, signature: inspect.Signature, original: Function) -> None:
    """A wrapper names the first arguments as fairseq does, and takes all of the others."""

    def positional(parameters: Any) -> list[str]:
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    ours = list(inspect.signature(wrapper).parameters.values())[1:]
    named, given = positional(ours), positional(signature.parameters.values())
    if not given[1:] and any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        return  # Another library's wrapper hides the names.
    takes_the_rest = any(p.kind is p.VAR_POSITIONAL for p in ours)
    start = int(given[:1] in (["self"], ["cls"]))
    if named[start:] != given[start : len(named) if takes_the_rest else None]:
        raise TypeError(
            f"this fairseq has {original.__qualname__}({', '.join(given)}), which "
            f"{wrapper.__module__} does not expect; install fairseq 0.12.2 or its GitHub main."
        )


def _put_back(owner: Any, name: str, original: Any) -> None:
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For a fault in the middle of a function of fairseq's, which no wrapper can reach."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        _put_back(owner, name, original)
