"""The one way in which this package changes a fairseq function."""

from collections.abc import Callable
from functools import wraps
from typing import Any

Function = Callable[..., Any]


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Replace `owner.name` with the decorated function, which is given the original first."""

    def install(wrapper: Function) -> Function:
        original = getattr(owner, name)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)
        return wrapper

    return install
