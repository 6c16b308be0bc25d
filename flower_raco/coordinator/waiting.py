"""How long the coordinator waits for sites, and how it reports which sites are late."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from flower_raco.core.base.errors import UserError, listing

log = logging.getLogger("flower_raco")

POLL_SECONDS = 0.05
"""The shortest pause between two checks for replies. It grows to 1 s during a long wait."""
LATE_SECONDS = 30.0
"""The time between warnings that some sites have not answered yet."""
PATIENCE_SECONDS = 300.0
"""The default wait before a late site is dropped for good: enough to restart its machine."""


class SiteError(UserError):
    """A site declined, sent a bad reply or did not answer in time. The run can be resumed."""


class Stalled(Exception):
    """Signals that the run should continue without some sites.

    Args:
        sites: The names of the sites that are late or have declined.
    """

    def __init__(self, sites: Iterable[str]) -> None:
        self.sites = tuple(sites)


@dataclass(frozen=True)
class Waiting:
    """The settings for waiting on the sites."""

    timeout: float = 3600
    """The longest wait for one round's replies, in seconds, after the sites' stated reply times."""
    patience: float | None = None
    """If `min_sites` is set, drop a site that is this many seconds late. None drops no site."""
    on_wait: Callable[[str], None] | None = None
    """Called at every poll with a description of the sites that have not answered."""


class Wait:
    """A timer for one request to the sites, which decides when to warn, drop sites or time out.

    Args:
        waiting: The time limits.
        held_back: The seconds for which sites may delay their replies, to hide their computing
            time, without being late.
    """

    def __init__(self, waiting: Waiting, held_back: float = 0.0) -> None:
        self._waiting, self._held_back = waiting, held_back
        self._start = time.monotonic()
        self._warnings = 0

    @property
    def is_late(self) -> bool:
        """Whether the wait has lasted long enough for a warning."""
        return self._warnings > 0

    @property
    def is_past_patience(self) -> bool:
        """Whether the sites that are still silent are late enough to be dropped."""
        patience, timeout = self._waiting.patience, self._waiting.timeout
        return patience is not None and self._overdue > min(patience, timeout)

    def heard(self) -> None:
        """Restart the clock after a reply, since fetching a large one can itself take minutes."""
        self._start = max(self._start, time.monotonic() - self._held_back)

    def extend(self, seconds: float) -> None:
        """Give the sites more time.

        Args:
            seconds: The time to add.
        """
        self._start += seconds

    def polls(self, awaited: Callable[[], str]) -> Iterator[None]:
        """Yield once for each poll, sleeping in between and warning about late sites.

        Args:
            awaited: Describes the sites that have not answered, for warnings and errors.

        Raises:
            SiteError: If the timeout passes before the caller leaves its loop.
        """
        began, timeout = time.monotonic(), self._waiting.timeout
        while True:
            was_timed_out = self._overdue > timeout
            yield
            waited = time.monotonic() - began
            if was_timed_out and self._overdue > timeout:
                raise SiteError(f"no answer from {awaited()} in {timeout:g} s")
            if self._waiting.on_wait:
                self._waiting.on_wait(awaited())
            if waited - self._held_back > (self._warnings + 1) * LATE_SECONDS:
                self._warnings += 1
                log.warning("waiting for %s (%.0f s)", awaited(), waited)
            time.sleep(min(POLL_SECONDS + waited / 40, 1.0))

    @property
    def _overdue(self) -> float:
        """The seconds that have passed since the replies were due. It is negative before then."""
        return time.monotonic() - self._start - self._held_back


def site_phrase(sites: Sequence[str]) -> str:
    """Return a phrase such as "site 'a'" for a message.

    Args:
        sites: The names of one or more sites.
    """
    return ("site " if len(sites) == 1 else "sites ") + listing(map(repr, sites))
