"""The errors and warnings that users see, and helpers for wording them."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A problem that the user can fix, such as an invalid job. The message names the cause.

    Examples:
        >>> from flower_raco import Job, UserError
        >>> try:
        ...     Job.load("no-such-job.toml")
        ... except UserError as error:
        ...     print(error)
        cannot read no-such-job.toml: No such file or directory
    """


class DataWarning(UserWarning):
    """A warning to a data owner that a table may not be read as intended.

    The text can quote cells and exact counts, so it is outside the privacy guarantee.

    Examples:
        Treat every such warning as an error:

        >>> import warnings
        >>> from flower_raco import DataWarning
        >>> with warnings.catch_warnings(action="error", category=DataWarning):
        ...     warnings.warn("'age' is empty in every row", DataWarning)
        Traceback (most recent call last):
        flower_raco.core.base.errors.DataWarning: 'age' is empty in every row
    """


class PrivacyWarning(UserWarning):
    """A warning that a value which must be public, such as a bound, came from private data.

    Examples:
        Treat every such warning as an error:

        >>> import warnings
        >>> from flower_raco import PrivacyWarning
        >>> with warnings.catch_warnings(action="error", category=PrivacyWarning):
        ...     warnings.warn("the bounds came from the data", PrivacyWarning)
        Traceback (most recent call last):
        flower_raco.core.base.errors.PrivacyWarning: the bounds came from the data
    """


def warn_of_data(text: str) -> None:
    """Issue a `DataWarning`. Code that answers a coordinator must never call this.

    Args:
        text: The message, which may reveal private data.
    """
    warnings.warn(text, DataWarning, stacklevel=3)


def printable(text: object) -> str:
    """Return text with its control characters escaped, so that a terminal does not act on them.

    Args:
        text: A string, or any object to convert to one.
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


@contextmanager
def as_user_error(prefix: str) -> Iterator[None]:
    """Turn any exception from a user's own code, run within the block, into a `UserError`.

    Args:
        prefix: The start of the message. The exception's own text follows it.

    Raises:
        UserError: If the block raises.
    """
    try:
        yield
    except Exception as error:
        raise UserError(f"{prefix}: {error}") from error


def suggestion(word: object, choices: Iterable[object]) -> str:
    """Return the hint "did you mean ...?" for a mistyped word, or else "choose from ...".

    Args:
        word: What the user wrote.
        choices: The valid values.
    """
    known = {str(choice).casefold(): repr(choice) for choice in choices}
    if nearest := difflib.get_close_matches(str(word).casefold(), known, n=1):
        return f"did you mean {known[nearest[0]]}?"
    return f"choose from {listing(known.values())}"


def listing(items: Iterable[str], limit: int = 12) -> str:
    """Return items joined by commas, as in "a, b and 3 more".

    Args:
        items: The texts to list.
        limit: The most items to show. The others are counted.
    """
    names = list(items)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
