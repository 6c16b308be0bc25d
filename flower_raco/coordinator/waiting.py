"""How long the coordinator waits for sites, and how it says whom it waits for."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from flower_raco.core.base.errors import UserError, listing

log = logging.getLogger("flower_raco")

POLL_SECONDS = 0.05
LATE_SECONDS = 30.0
"""The time between warnings that sites are still awaited."""
PATIENCE_SECONDS = 300.0
"""The default wait before a late site is given up for good: enough to restart its machine."""


class SiteError(UserError):
    """A site declined, or did not answer in time. The training can be resumed."""


class Stalled(Exception):
    """Raised when the training is to go on without `sites`, which are late or have declined."""

    def __init__(self, sites: Iterable[str]) -> None:
        self.sites = tuple(sites)


@dataclass(frozen=True)
class Waiting:
    timeout: float = 3600
    """The most seconds to wait in one exchange, beyond the sites' own deadlines."""
    patience: float | None = None
    """The seconds that a site may be late before it is given up, if the plan allows that.

    With None, no site is given up.
    """
    on_wait: Callable[[str], None] | None = None
    """A callback that is told at every poll whom the coordinator waits for."""


class Wait:
    """The clock of one exchange. `held_back` is for how many seconds sites keep their replies."""

    def __init__(self, waiting: Waiting, held_back: float = 0.0) -> None:
        self._waiting, self._held_back, self._start = waiting, held_back, time.monotonic()
        self._reports = 0

    @property
    def is_late(self) -> bool:
        return self._reports > 0

    @property
    def is_past_patience(self) -> bool:
        patience, timeout = self._waiting.patience, self._waiting.timeout
        return patience is not None and self._overdue > min(patience, timeout)

    def heard(self) -> None:
        """Wait afresh after a reply, since fetching a large one can itself take minutes."""
        self._start = max(self._start, time.monotonic() - self._held_back)

    def extend(self, seconds: float) -> None:
        self._start += seconds

    def polls(self, awaited: Callable[[], str]) -> Iterator[None]:
        """Yield until the caller stops, naming now and then whom it waits for."""
        began, timeout = time.monotonic(), self._waiting.timeout
        while True:
            is_last = self._overdue > timeout
            yield
            waited = time.monotonic() - began
            if is_last and self._overdue > timeout:
                raise SiteError(f"no answer from {awaited()} in {timeout:g} s")
            if self._waiting.on_wait:
                self._waiting.on_wait(awaited())
            if waited - self._held_back > (self._reports + 1) * LATE_SECONDS:
                self._reports += 1
                log.warning("waiting for %s (%.0f s)", awaited(), waited)
            time.sleep(min(POLL_SECONDS + waited / 40, 1.0))

    @property
    def _overdue(self) -> float:
        return time.monotonic() - self._start - self._held_back


def named(sites: Sequence[str]) -> str:
    return ("site " if len(sites) == 1 else "sites ") + listing(map(repr, sites))
