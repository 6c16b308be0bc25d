"""A site's durable record of the plans that it has agreed to, and what it has spent and released.

The ledger is a SQLite file, because Flower saves its own state only after a reply has left, and
loses that state on a restart. Every condition is tested in the same transaction as the write that
it guards.
"""

import math
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from flower_raco.core.base.arrays import Body
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import FORMAT_VERSION, Positive, Settings, require_format
from flower_raco.core.privacy import accounting, noise
from flower_raco.core.privacy.plan import MAX_EPSILON, Delta, Plan, Trust
from flower_raco.core.privacy.refusal import Code, Refusal

Rule = Literal["sum", "gaussian"]
"""How a ledger adds up the costs of runs.

"sum" adds the epsilons and the deltas. "gaussian" adds the values of mu^2 (1 / noise_multiplier^2,
summed over a run's rounds), which is tighter, but accepts only unsampled Gaussian releases.
"""

_TABLES = """
CREATE TABLE terms (rule TEXT NOT NULL, epsilon REAL, delta REAL, mu_squared REAL);
CREATE TABLE plans (
    training TEXT PRIMARY KEY, plan TEXT NOT NULL,
    epsilon REAL NOT NULL, delta REAL NOT NULL, mu_squared REAL, charged_at TEXT);
CREATE TABLE enrolments (
    training TEXT NOT NULL, site TEXT NOT NULL, nonce TEXT NOT NULL,
    roster BLOB, round INTEGER NOT NULL DEFAULT 0, request BLOB, reply BLOB,
    PRIMARY KEY (training, site));
"""
_ANSWERED = "MAX(round - (reply IS NULL), 0)"
"""SQL for the latest round that a site began in a run, minus one if it has no reply yet."""
_CHANGED_ROSTER = "the roster of sites or this site's snapshot of records changed after round 1"
_UNCHARGED_KEPT = 8
"""How many runs the ledger remembers that the site agreed to but never began."""
_ROUNDING = 1 + 1e-9
"""The tolerance on the budget, so that rounding errors do not refuse a plan that just fits."""


class Budget(Settings):
    """The lifetime privacy budget: what a data owner may spend over all runs together."""

    epsilon: Annotated[Positive, Field(le=MAX_EPSILON)]
    """The largest total epsilon."""
    delta: Delta
    """The largest total delta."""


@dataclass(frozen=True)
class RoundRequest:
    """One round's request to one site, as the ledger identifies it."""

    training: str
    """The run's id."""
    site: str
    """The site's name."""
    nonce: str
    """The random id that the ledger gave when the site agreed to the plan that is being used."""
    number: int
    """The round's number, counted from 1."""
    roster: bytes
    """Digests of what must not change after the first round.

    They cover the roster (the list of enrolled sites), and any random split for evaluation.
    """
    request: bytes
    """A digest of the whole request."""
    may_skip: bool = False
    """Whether the plan has rounds that may go unused."""


@dataclass(frozen=True)
class Charge:
    """One run whose privacy cost has been deducted from the site's budget."""

    training: str
    """The run's id."""
    plan: Plan
    """The plan that was paid for."""
    epsilon: float
    """The plan's cost, as the site computed it."""
    charged_at: str
    """When the first round began, in UTC."""
    rounds: int
    """The number of the last round that the site has answered."""


@dataclass(frozen=True)
class Statement:
    """A site's lifetime privacy budget, how much of it is spent, and on which runs."""

    rule: Rule
    """How the costs of runs are added up."""
    budget: Budget | None
    """The lifetime budget, or None if there is no limit."""
    epsilon: float
    """The total epsilon that has been spent."""
    delta: float
    """The delta at which the total epsilon holds."""
    charges: list[Charge]
    """The charged runs, oldest first."""

    @property
    def weakest_trust(self) -> Trust | None:
        """The trust mode with the weakest guarantee among the charged runs, or None if no runs."""
        modes = [charge.plan.trust for charge in self.charges]
        return max(modes, key=get_args(Trust).index, default=None)


class Ledger:
    """Keeps a site within its lifetime privacy budget, and lets it answer each round only once.

    A method raises a `Refusal` if the file cannot be read or written.

    Args:
        path: An existing ledger, or None for a new one in memory that has no limit.

    Raises:
        Refusal: If the file is missing or damaged.
        UserError: If a later version of flower-raco wrote the file.
    """

    def __init__(self, path: Path | None) -> None:
        self.name = str(path or "the ledger")
        if path and not path.is_file():
            raise Refusal(Code.LEDGER, f"the privacy ledger {path} is missing; restore it")
        with self._refusing_faults():
            self._db = _connect(path, create=None if path else "sum")
            ((version,),) = self._db.execute("PRAGMA user_version")
            ((health,),) = self._db.execute("PRAGMA quick_check(1)")
        if version == 0 or health != "ok":
            raise Refusal(Code.LEDGER, f"{self.name} is damaged or is not a ledger; restore it")
        require_format(version, self.name)

    @classmethod
    def create(cls, path: Path, budget: Budget | None, rule: Rule = "sum") -> Self:
        """Create a ledger file that only its owner can read.

        Args:
            path: Where to create the file. It must not exist yet.
            budget: The lifetime budget, or None for no limit.
            rule: How the costs of runs are added up.

        Returns:
            The new ledger, open.

        Raises:
            UserError: If the file exists or cannot be created.
        """
        try:
            path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise UserError(f"cannot make the ledger {path}: {error.strerror}") from None
        _connect(path, create=rule).close()
        ledger = cls(path)
        if budget:
            ledger.set_budget(budget)
        return ledger

    def close(self) -> None:
        """Close the connection to the file."""
        self._db.close()

    def set_budget(self, budget: Budget) -> None:
        """Change the lifetime budget. What has been spent stays spent.

        Args:
            budget: The limit that the data owner has set.
        """
        with self._transaction():
            if self._run("SELECT epsilon, delta FROM terms") != (budget.epsilon, budget.delta):
                allowance = accounting.gaussian_allowance(budget.epsilon, budget.delta)
                update = "UPDATE terms SET epsilon = ?, delta = ?, mu_squared = ?"
                self._run(update, budget.epsilon, budget.delta, allowance)

    def quote(self, plan: Plan) -> float:
        """Return a plan's epsilon as this site computes it. Nothing is recorded.

        Args:
            plan: The plan to cost.

        Raises:
            Refusal: If the plan costs more than it claims, or more than the budget has left.
        """
        cost = _cost(plan)
        with self._transaction():
            self._require_room(*cost)
        return cost[0]

    def _require_same_site(self, training: str, site: str) -> None:
        """Refuse to join one run under two site names, which would answer twice and pay once."""
        others = "SELECT site FROM enrolments WHERE training = ? AND site != ?"
        other = self._run(others, training, site)
        if other:
            raise Refusal(Code.CHANGED, f"this training run was enrolled as site {other[0]!r}")

    def enrol(self, training: str, site: str, plan: Plan) -> str:
        """Agree to a run's plan, if it fits the privacy budget. Nothing is spent yet.

        Args:
            training: The run's id.
            site: The site's name.
            plan: The run's plan.

        Returns:
            The enrolment's nonce, a random id. Enrolling again returns the same one.

        Raises:
            Refusal: If the run was enrolled with another plan or site name, if the plan's delta is
                too large, or if it costs more than it claims or than the budget has left.
        """
        cost = _cost(plan)
        with self._transaction():
            known = self._run("SELECT plan, charged_at FROM plans WHERE training = ?", training)
            if known and known[0] != plan.text:
                raise Refusal(Code.CHANGED, "this training run was enrolled with another plan")
            self._require_same_site(training, site)
            if not known:
                _require(accounting.require_small_delta, plan, Code.DELTA)
            if not (known and known[1]):
                self._require_room(*cost)
            add_plan = "INSERT OR IGNORE INTO plans VALUES (?, ?, ?, ?, ?, NULL)"
            self._run(add_plan, training, plan.text, *cost)
            add_site = "INSERT OR IGNORE INTO enrolments (training, site, nonce) VALUES (?, ?, ?)"
            self._run(add_site, training, site, secrets.token_hex(16))
        return self.enrolment(training, site)[1]

    def expire(self) -> list[str]:
        """Forget the runs that the site agreed to but never began, except for the latest few.

        Enrolling is free, so a coordinator could otherwise fill the ledger.

        Returns:
            The ids of the forgotten runs.
        """
        with self._transaction():
            old = self._db.execute(
                "SELECT training FROM plans WHERE charged_at IS NULL "
                "ORDER BY rowid DESC LIMIT -1 OFFSET ?",
                (_UNCHARGED_KEPT,),
            ).fetchall()
            self._db.executemany("DELETE FROM plans WHERE training = ?", old)
            self._db.executemany("DELETE FROM enrolments WHERE training = ?", old)
        return [training for (training,) in old]

    def enrolment(self, training: str, site: str) -> tuple[str, str]:
        """Return the plan that a site agreed to, as JSON, and the random id of that enrolment.

        Args:
            training: The run's id.
            site: The site's name.

        Raises:
            Refusal: If the site has not enrolled in the run.
        """
        row = self._enrolled("plan, nonce", training, site)
        if row is None:
            raise Refusal(Code.NOT_ENROLLED, f"{self.name} has no training run {training}")
        return row[0], row[1]

    def charged(self) -> int:
        """Return the number of runs that have spent some of the privacy budget."""
        with self._refusing_faults():
            return int(self._run("SELECT COUNT(charged_at) FROM plans")[0])

    def released(self, training: str, site: str, plan: Plan) -> int | None:
        """Return the last round that a site answered, or None unless it enrolled with this plan.

        Args:
            training: The run's id.
            site: The site's name.
            plan: The plan, whose text must be exactly the enrolled one.
        """
        row = self._enrolled(f"plan, {_ANSWERED}", training, site)
        return row[1] if row and row[0] == plan.text else None

    def has_begun(self, training: str, site: str) -> bool:
        """Return whether a site has begun a run's first round.

        Beginning it charges the whole plan to the budget, and fixes the list of sites.

        Args:
            training: The run's id.
            site: The site's name.
        """
        row = self._enrolled("roster", training, site)
        return row is not None and row[0] is not None

    def repeat(self, turn: RoundRequest) -> Body | None:
        """Look up the stored reply to a request, and check that the request is allowed.

        No round is answered for two different requests, and none after a later round.

        Args:
            turn: The request.

        Returns:
            The stored reply if this request has been answered, or None if it may be answered now.

        Raises:
            Refusal: If the enrolment has expired, the round was used for another request or has
                passed, or it is out of order.
        """
        # One query reads all of this. It loads the reply, which may be long, only for a repeat.
        reply = f"CASE round WHEN {turn.number:d} THEN reply END"
        columns = f"nonce, round, request, typeof(reply) != 'null', {reply}"
        row = self._enrolled(columns, turn.training, turn.site)
        # If the enrolment had expired and been made again, a cheaper plan could pay for this reply.
        if row is None or row[0] != turn.nonce:
            raise Refusal(Code.NOT_ENROLLED, f"the enrolment in {turn.training} has expired")
        _, latest, latest_request, is_answered, stored = row
        if turn.number == latest and turn.request == latest_request:
            return None if stored is None else bytes(stored)
        if turn.number <= latest:
            raise Refusal(Code.SPENT, f"round {turn.number} is already used, or has passed")
        if not turn.may_skip and (turn.number != latest + 1 or (latest and not is_answered)):
            raise Refusal(Code.UNPLANNED, f"round {turn.number} was asked for after round {latest}")
        return None

    def begin(self, turn: RoundRequest) -> None:
        """Mark a round as used by this request, before any record is touched.

        The first round charges the whole plan to the budget, and fixes the roster (the list of
        sites). A round's duration or failure might reveal something, so a coordinator must not be
        able to try a round for free, or to try it again with different values.

        Args:
            turn: The request.

        Raises:
            Refusal: If `repeat` refuses the request, the roster has changed, or the plan no longer
                fits the budget.
        """
        with self._transaction():
            if self.repeat(turn) is not None:
                return
            (fixed,) = self._enrolled("roster", turn.training, turn.site)
            if fixed not in (None, turn.roster):
                raise Refusal(Code.ROSTER, _CHANGED_ROSTER)
            self._charge(turn.training)
            self._db.execute(
                "UPDATE enrolments SET roster = ?, round = ?, request = ?, reply = NULL "
                "WHERE training = ? AND site = ?",
                (turn.roster, turn.number, turn.request, turn.training, turn.site),
            )

    def record(self, turn: RoundRequest, reply: Body) -> Body:
        """Store the reply to a round that has begun.

        Args:
            turn: The request that was passed to `begin`.
            reply: The reply that was computed for it.

        Returns:
            The bytes that may leave the site. If another handler answered the same request first,
            they are that handler's reply.

        Raises:
            Refusal: If the round was not begun for this request.
        """
        with self._transaction():
            stored = self.repeat(turn)
            if stored is not None:
                return stored
            written = self._db.execute(
                "UPDATE enrolments SET reply = ? "
                "WHERE training = ? AND site = ? AND round = ? AND request = ?",
                (reply, turn.training, turn.site, turn.number, turn.request),
            )
            if written.rowcount != 1:
                raise Refusal(Code.UNPLANNED, "the ledger has no open round for this request")
        return reply

    def statement(self) -> Statement:
        """Return the lifetime privacy budget, how much of it is spent, and each run's cost."""
        with self._transaction():
            rule, epsilon, delta = self._run("SELECT rule, epsilon, delta FROM terms")
            spent_epsilon, spent_delta, spent_mu_squared = self._spent()
            rows = self._db.execute(
                f"SELECT training, plan, epsilon, charged_at, MAX({_ANSWERED}) FROM plans "
                "JOIN enrolments USING (training) WHERE charged_at IS NOT NULL "
                "GROUP BY training ORDER BY charged_at, plans.rowid"
            ).fetchall()
        charges = [Charge(row[0], Plan.from_text(row[1]), *row[2:]) for row in rows]
        budget = None if epsilon is None else Budget(epsilon=epsilon, delta=delta)
        if rule == "gaussian" and budget:
            spent_epsilon, spent_delta = accounting.gaussian_epsilon(spent_mu_squared, delta), delta
        return Statement(rule, budget, spent_epsilon, spent_delta, charges)

    def _charge(self, training: str) -> None:
        """Charge a run's whole plan, once, or refuse it if the budget has no room."""
        query = "SELECT epsilon, delta, mu_squared, charged_at FROM plans WHERE training = ?"
        *cost, charged_at = self._run(query, training)
        if charged_at is None:
            self._require_room(*cost)
            self._run("UPDATE plans SET charged_at = datetime('now') WHERE training = ?", training)

    def _require_room(self, epsilon: float, delta: float, mu_squared: float | None) -> None:
        """Refuse a cost that, added up by the ledger's `Rule`, would exceed the budget."""
        terms = self._run("SELECT rule, epsilon, delta, mu_squared FROM terms")
        rule, max_epsilon, max_delta, max_mu_squared = terms
        if max_epsilon is None:
            return
        used_epsilon, used_delta, used_mu_squared = self._spent()
        if rule == "sum":
            fits = used_epsilon + epsilon <= max_epsilon * _ROUNDING
            fits = fits and used_delta + delta <= max_delta * _ROUNDING
            left = f"epsilon {max_epsilon - used_epsilon:.4g}"
            left += f" and delta {max_delta - used_delta:.3g}"
        elif mu_squared is None:
            raise Refusal(Code.BUDGET, f"{self.name} takes only unsampled Gaussian releases")
        else:
            fits = used_mu_squared + mu_squared <= max_mu_squared * _ROUNDING
            left = f"{1 - used_mu_squared / max_mu_squared:.1%} of its budget"
        if not fits:
            costs = f"the plan costs epsilon {epsilon:.4g} and delta {delta:.3g}"
            raise Refusal(Code.BUDGET, f"{costs}, and {self.name} has {left} left")

    def _spent(self) -> Any:
        """Return the totals of epsilon, delta and mu^2 over the charged runs."""
        totals = "TOTAL(epsilon), TOTAL(delta), TOTAL(mu_squared)"
        return self._run(f"SELECT {totals} FROM plans WHERE charged_at IS NOT NULL")

    def _enrolled(self, columns: str, training: str, site: str) -> Any:
        """Return some SQL columns of a site's enrolment and its plan, or None if there is none."""
        source = "plans JOIN enrolments USING (training) WHERE training = ? AND site = ?"
        with self._refusing_faults():
            return self._run(f"SELECT {columns} FROM {source}", training, site)

    def _run(self, sql: str, *values: object) -> Any:
        """Run one SQL statement, and return its first row, or None if it has none."""
        rows = self._db.execute(sql, values).fetchall()
        return rows[0] if rows else None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Hold the database's write lock, and commit at the end unless an error is raised."""
        with self._refusing_faults(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _refusing_faults(self) -> Iterator[None]:
        """Turn any error from SQLite into a refusal."""
        try:
            yield
        except sqlite3.Error as error:
            raise Refusal(Code.LEDGER, f"cannot use {self.name}: {error}") from None


def _connect(path: Path | None, create: Rule | None) -> sqlite3.Connection:
    """Open a database whose commits survive a power cut, since a reply leaves after each commit.

    If `create` gives a rule, the tables of a new ledger with that rule are created. The path is not
    passed as a URI, because SQLite refuses a URI with the host of a Windows network path.
    """
    address = path.absolute() if path else ":memory:"
    database = sqlite3.connect(address, timeout=60, isolation_level=None)
    database.execute("PRAGMA synchronous = EXTRA")
    database.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the drive's cache.
    if create:
        database.executescript(_TABLES)
        database.execute("INSERT INTO terms (rule) VALUES (?)", (create,))
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    return database


def _require(check: Callable[[Plan], None], plan: Plan, code: Code) -> None:
    """Run one of the coordinator's own checks on a plan, and turn its error into a refusal."""
    try:
        check(plan)
    except UserError as error:
        raise Refusal(code, str(error)) from None


def _cost(plan: Plan) -> tuple[float, float, float | None]:
    """Compute a plan's epsilon, delta and mu^2 from its releases, and not from what it claims.

    This refuses a plan that costs more than it claims, or whose noise cannot be drawn.
    """
    releases = tuple(plan.releases)
    epsilon = accounting.epsilon_of(releases, plan.delta)
    # The tolerance lets two machines' accountants round differently. The site charges its own cost.
    if epsilon > (plan.epsilon or math.inf) * 1.001:
        claim = f"the plan claims epsilon {plan.epsilon:.4g}, but its noise gives {epsilon:.4g}"
        raise Refusal(Code.NOISE, claim)
    _require(noise.require_drawable, plan, Code.MALFORMED)
    return epsilon, plan.delta, accounting.mu_squared(releases)
