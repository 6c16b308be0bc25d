"""A table of the classes of one kind, in which adding one takes one line."""

from collections import UserDict
from importlib import import_module
from typing import Any, Generic, TypeVar, cast

Key = TypeVar("Key")
Kind = TypeVar("Kind")


class Registry(UserDict[Key, Any], Generic[Key, Kind]):
    """A table that is given `"module:Class"` for each key, and imports the class on first use.

    A module that starts with a dot is within `package`. A job or a message can only pick a key, so
    neither can make a site import anything that is not listed.
    """

    def __init__(self, package: str | None) -> None:
        self._package, self.data = package, {}

    def __getitem__(self, key: Key) -> type[Kind]:
        module, name = self.data[key].split(":")
        return cast(type[Kind], getattr(import_module(module, self._package), name))
