"""Errors and warnings that are meant for the user to read."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A problem that the user can mend. The message names the cause."""


class DataWarning(UserWarning):
    """A warning about a table, for its holder. What it tells is outside the guarantee."""


class PrivacyWarning(UserWarning):
    """A warning that something which must be public came from private data."""


def warn_of_data(text: str) -> None:
    """Tell the holder of a table about it. No site that a coordinator can hear calls this."""
    warnings.warn(text, DataWarning, stacklevel=3)


def printable(words: object) -> str:
    """The words with their control characters spelt out, since a terminal would obey those."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(words))


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn any failure of a user's own code into a `UserError` that starts with these words."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{what}: {error}") from error


def suggestion(word: object, choices: Iterable[object]) -> str:
    """Point to the choice nearest to a mistaken word, or else list some."""
    known = {str(choice).casefold(): repr(choice) for choice in choices}
    if nearest := difflib.get_close_matches(str(word).casefold(), known, n=1):
        return f"did you mean {known[nearest[0]]}?"
    return f"choose from {listing(known.values())}"


def listing(items: Iterable[str], most: int = 12) -> str:
    names = list(items)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
