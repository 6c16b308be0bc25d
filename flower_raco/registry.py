"""A table of the classes of one kind, in which adding one takes one line."""

from collections import UserDict
from functools import cache
from importlib import import_module
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
Kind = TypeVar("Kind")


@cache
def _imported(path: str, package: str | None) -> Any:
    """A round looks up a dozen classes, and `import_module` is slow even for a loaded module."""
    module, name = path.split(":")
    return getattr(import_module(module, package), name)


class Registry(UserDict[Key, Any], Generic[Key, Kind]):
    """A table that is given `"module:Class"` for each key, and imports the class on first use.

    A module that starts with a dot is within `package`. A job or a message can only pick a key, so
    neither can make a site import anything that is not listed.
    """

    def __init__(self, package: str | None) -> None:
        self._package, self.data = package, {}

    def __getitem__(self, key: Key) -> type[Kind]:
        kind: type[Kind] = _imported(self.data[key], self._package)
        return kind
