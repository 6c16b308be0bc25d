"""A table of the classes of one kind, in which adding one takes one line."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TypeVar

Key = TypeVar("Key")
Kind = TypeVar("Kind")


class Registry(Mapping[Key, type[Kind]]):
    """Finds each class by its home, `"module:Class"`, and imports it only when it is asked for.

    A module that starts with a dot is within `package`. A job or a message can only pick a key, so
    neither can make a site import anything that is not listed.
    """

    def __init__(self, package: str | None, homes: dict[Key, str]) -> None:
        self._package, self.homes = package, homes

    def __getitem__(self, key: Key) -> type[Kind]:
        module, name = self.homes[key].split(":")
        kind: type[Kind] = getattr(import_module(module, self._package), name)
        return kind

    def __iter__(self) -> Iterator[Key]:
        return iter(self.homes)

    def __len__(self) -> int:
        return len(self.homes)
