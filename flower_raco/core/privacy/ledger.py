"""A site's durable account of what it has agreed to, spent and released.

The ledger is a SQLite file, because Flower saves its own state only after a reply has left, and
loses it on a restart. Every condition is tested in the same transaction as the write that it
guards.
"""

import math
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import FORMAT_VERSION, Positive, Settings, require_format
from flower_raco.core.privacy import accounting, noise
from flower_raco.core.privacy.plan import MAX_EPSILON, Delta, Plan, Trust
from flower_raco.core.privacy.refusal import Code, Refusal

Rule = Literal["sum", "gaussian"]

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
"""SQL for an enrolment's last round, less one if that round has begun and has no reply yet."""
_CHANGED_ROSTER = "the roster or the snapshot has changed since the first round"
_UNCHARGED_KEPT = 8
_ROUNDING = 1 + 1e-9


class Budget(Settings):
    """What a data holder may spend, over all trainings together."""

    epsilon: Annotated[Positive, Field(le=MAX_EPSILON)]
    delta: Delta


@dataclass(frozen=True)
class Turn:
    """One request to one site."""

    training: str
    site: str
    nonce: str
    """The nonce of the enrolment under whose plan the request is answered."""
    number: int
    roster: bytes
    """What the first round fixes: a digest of the roster, and one of any coins."""
    request: bytes
    """A digest of the whole request."""
    may_skip: bool = False
    """Whether the plan has rounds that may go unused."""


@dataclass(frozen=True)
class Charge:
    """One training that the ledger has charged."""

    training: str
    plan: Plan
    epsilon: float
    charged_at: str
    rounds: int
    """The number of the last round that has been released."""


@dataclass(frozen=True)
class Statement:
    """A ledger's budget, the total that it has spent, and each charge."""

    rule: Rule
    budget: Budget | None
    epsilon: float
    delta: float
    charges: list[Charge]

    @property
    def weakest_trust(self) -> Trust | None:
        modes = [charge.plan.trust for charge in self.charges]
        return max(modes, key=get_args(Trust).index, default=None)


class Ledger:
    """Keeps a site within its lifetime budget, and lets it answer each round only once."""

    def __init__(self, path: Path | None) -> None:
        """Open a ledger that exists. Without a path, start one in memory that has no limit."""
        self.name = str(path or "the ledger")
        if path and not path.is_file():
            raise Refusal(Code.LEDGER, f"there is no ledger {path}; restore it")
        with self._refusing_faults():
            self._db = _connect(path)
            if path is None:
                _lay_out(self._db, "sum")
            ((version,),) = self._db.execute("PRAGMA user_version")
            ((health,),) = self._db.execute("PRAGMA quick_check(1)")
        if version == 0 or health != "ok":
            raise Refusal(Code.LEDGER, f"{self.name} is damaged or is no ledger; restore it")
        require_format(version, self.name)

    @classmethod
    def create(cls, path: Path, budget: Budget | None, rule: Rule = "sum") -> Self:
        try:
            path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise UserError(f"cannot make the ledger {path}: {error.strerror}") from None
        database = _connect(path)
        _lay_out(database, rule)
        database.close()
        ledger = cls(path)
        if budget:
            ledger.set_budget(budget)
        return ledger

    def close(self) -> None:
        self._db.close()

    def set_budget(self, budget: Budget) -> None:
        """Take the limit that the ledger's owner has set. What was spent stays spent."""
        with self._transaction():
            if self._one("SELECT epsilon, delta FROM terms") != (budget.epsilon, budget.delta):
                allowance = accounting.gaussian_allowance(budget.epsilon, budget.delta)
                self._db.execute(
                    "UPDATE terms SET epsilon = ?, delta = ?, mu_squared = ?",
                    (budget.epsilon, budget.delta, allowance),
                )

    def quote(self, plan: Plan) -> float:
        """The plan's epsilon as computed here, if the budget has room. Nothing is recorded."""
        cost = _cost(plan)
        with self._transaction():
            self._require_room(*cost)
        return cost[0]

    def _require_same_site(self, training: str, site: str) -> None:
        """Refuse a second name in one run, under which the site would answer a paid plan again."""
        others = "SELECT site FROM enrolments WHERE training = ? AND site != ?"
        other = self._one(others, training, site)
        if other:
            raise Refusal(Code.CHANGED, f"this training was enrolled as site {other[0]!r}")

    def enrol(self, training: str, site: str, plan: Plan) -> str:
        """Agree to a plan that fits, and return the site's nonce. Nothing is charged yet."""
        cost = _cost(plan)
        with self._transaction():
            known = self._one("SELECT plan, charged_at FROM plans WHERE training = ?", training)
            if known and known[0] != plan.text:
                raise Refusal(Code.CHANGED, "this training was enrolled with another plan")
            self._require_same_site(training, site)
            if not known:
                _require_small_delta(plan)
            if not (known and known[1]):
                self._require_room(*cost)
            self._db.execute(
                "INSERT OR IGNORE INTO plans VALUES (?, ?, ?, ?, ?, NULL)",
                (training, plan.text, *cost),
            )
            self._db.execute(
                "INSERT OR IGNORE INTO enrolments (training, site, nonce) VALUES (?, ?, ?)",
                (training, site, secrets.token_hex(16)),
            )
        return self.enrolment(training, site)[1]

    def expire(self) -> list[str]:
        """Forget all but the latest uncharged trainings, and return the forgotten ones' ids.

        Enrolling is free, so a coordinator could otherwise fill the ledger.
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
        """The plan that a site agreed to, as JSON, and the nonce that it gave."""
        row = self._enrolled("plan, nonce", training, site)
        if row is None:
            raise Refusal(Code.NOT_ENROLLED, f"{self.name} has no training {training}")
        return row[0], row[1]

    def charged(self) -> int:
        """How many trainings have been charged."""
        with self._refusing_faults():
            return int(self._one("SELECT COUNT(charged_at) FROM plans")[0])

    def released(self, training: str, site: str, plan: Plan) -> int | None:
        """The last round that the site answered, or None unless it enrolled with this very plan."""
        row = self._enrolled(f"plan, {_ANSWERED}", training, site)
        return row[1] if row and row[0] == plan.text else None

    def has_begun(self, training: str, site: str) -> bool:
        """Whether the site has been charged for the training, which has fixed its roster."""
        row = self._enrolled("roster", training, site)
        return row is not None and row[0] is not None

    def repeat(self, turn: Turn) -> bytes | None:
        """The stored reply if this request has been answered, or None if it may be answered now.

        No round is answered for two requests, and none after a later one.
        """
        row = self._enrolled("nonce, round, request, reply", turn.training, turn.site)
        # Had it expired and been made anew, a cheaper plan would pay for this reply.
        if row is None or row[0] != turn.nonce:
            raise Refusal(Code.NOT_ENROLLED, f"the enrolment in {turn.training} has expired")
        _, latest, latest_request, stored = row
        if turn.number == latest and turn.request == latest_request:
            return None if stored is None else bytes(stored)
        if turn.number <= latest:
            raise Refusal(Code.SPENT, f"round {turn.number} has been released already")
        if not turn.may_skip and (turn.number != latest + 1 or (latest and stored is None)):
            detail = f"round {turn.number} was asked for after round {latest}"
            raise Refusal(Code.UNPLANNED, detail)
        return None

    def begin(self, turn: Turn) -> None:
        """Spend a round on this request, before any record is touched.

        The first round charges the whole plan and fixes the roster. So whatever a round's time or
        its failure may tell, it cannot be tried for free, or with one broadcast after another.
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

    def record(self, turn: Turn, reply: bytes) -> bytes:
        """Record the reply to a round that has begun, and return the bytes that may leave the site.

        If another handler answered the same request first, its reply is returned instead.
        """
        with self._transaction():
            if (stored := self.repeat(turn)) is not None:
                return stored
            written = self._db.execute(
                "UPDATE enrolments SET reply = ? "
                "WHERE training = ? AND site = ? AND round = ? AND request = ?",
                (reply, turn.training, turn.site, turn.number, turn.request),
            )
            if written.rowcount != 1:
                raise Refusal(Code.UNPLANNED, f"round {turn.number} was not begun")
        return reply

    def statement(self) -> Statement:
        with self._transaction():
            rule, epsilon, delta = self._one("SELECT rule, epsilon, delta FROM terms")
            spent = self._spent()
            rows = self._db.execute(
                f"SELECT training, plan, epsilon, charged_at, MAX({_ANSWERED}) FROM plans "
                "JOIN enrolments USING (training) WHERE charged_at IS NOT NULL "
                "GROUP BY training ORDER BY charged_at, plans.rowid"
            ).fetchall()
        charges = [Charge(row[0], Plan.from_text(row[1]), *row[2:]) for row in rows]
        budget = None if epsilon is None else Budget(epsilon=epsilon, delta=delta)
        if rule == "gaussian" and budget:
            spent = accounting.gaussian_epsilon(spent[2], delta), delta, spent[2]
        return Statement(rule, budget, spent[0], spent[1], charges)

    def _charge(self, training: str) -> None:
        """Charge a training's whole plan, once, or refuse it if the budget has no room."""
        *cost, charged_at = self._one(
            "SELECT epsilon, delta, mu_squared, charged_at FROM plans WHERE training = ?", training
        )
        if charged_at is None:
            self._require_room(*cost)
            self._db.execute(
                "UPDATE plans SET charged_at = datetime('now') WHERE training = ?", (training,)
            )

    def _require_room(self, epsilon: float, delta: float, mu_squared: float | None) -> None:
        """Refuse a cost that, added by the ledger's rule to what is spent, exceeds the budget."""
        rule, *limits = self._one("SELECT rule, epsilon, delta, mu_squared FROM terms")
        if limits[0] is None:
            return
        spent = self._spent()
        if rule == "sum":
            fits = all(
                before + cost <= limit * _ROUNDING
                for before, cost, limit in zip(spent, (epsilon, delta), limits, strict=False)
            )
            left = f"epsilon {limits[0] - spent[0]:.4g} and delta {limits[1] - spent[1]:.3g}"
        elif mu_squared is None:
            raise Refusal(Code.BUDGET, f"{self.name} takes only unsampled Gaussian releases")
        else:
            fits = spent[2] + mu_squared <= limits[2] * _ROUNDING
            left = f"{1 - spent[2] / limits[2]:.1%} of its budget"
        if not fits:
            costs = f"the plan costs epsilon {epsilon:.4g} and delta {delta:.3g}"
            raise Refusal(Code.BUDGET, f"{costs}, and {self.name} has {left} left")

    def _spent(self) -> tuple[float, float, float]:
        spent: tuple[float, float, float] = self._one(
            "SELECT TOTAL(epsilon), TOTAL(delta), TOTAL(mu_squared) FROM plans "
            "WHERE charged_at IS NOT NULL"
        )
        return spent

    def _enrolled(self, columns: str, training: str, site: str) -> Any:
        """These columns of a site's enrolment and its plan, or None."""
        source = "plans JOIN enrolments USING (training) WHERE training = ? AND site = ?"
        with self._refusing_faults():
            return self._one(f"SELECT {columns} FROM {source}", training, site)

    def _one(self, sql: str, *values: object) -> Any:
        rows = self._db.execute(sql, values).fetchall()
        return rows[0] if rows else None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._refusing_faults(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _refusing_faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise Refusal(Code.LEDGER, f"cannot use {self.name}: {error}") from None


def _connect(path: Path | None) -> sqlite3.Connection:
    """Open a database whose commits outlast a power cut, since a reply leaves after each.

    The path is not given as a URI, in which SQLite refuses the host of a Windows network path.
    """
    address = path.absolute() if path else ":memory:"
    database = sqlite3.connect(address, timeout=60, isolation_level=None)
    database.execute("PRAGMA synchronous = EXTRA")
    database.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the drive's cache.
    return database


def _lay_out(database: sqlite3.Connection, rule: Rule) -> None:
    database.executescript(_TABLES)
    database.execute("INSERT INTO terms (rule) VALUES (?)", (rule,))
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _require_small_delta(plan: Plan) -> None:
    try:
        accounting.require_small_delta(plan)
    except UserError as error:
        raise Refusal(Code.DELTA, str(error)) from None


def _cost(plan: Plan) -> tuple[float, float, float | None]:
    """Epsilon, delta and mu^2, worked out from the releases and not from what the plan claims.

    This refuses a plan that costs more than it claims, or whose noise cannot be drawn.
    """
    releases = tuple(plan.releases)
    epsilon = accounting.epsilon_of(releases, plan.delta)
    # The slack lets two machines' accountants differ in rounding; the ledger keeps its own figure.
    if epsilon > (plan.epsilon or math.inf) * 1.001:
        claim = f"the plan claims epsilon {plan.epsilon:.4g} and costs {epsilon:.4g}"
        raise Refusal(Code.NOISE, claim)
    try:
        noise.require_drawable(plan)
    except UserError as error:
        raise Refusal(Code.MALFORMED, str(error)) from None
    return epsilon, plan.delta, accounting.mu_squared(releases)
