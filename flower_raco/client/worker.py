"""The process in which a serving site keeps its records.

A process remembers its work: after freeing a large table, for one, it allocates faster. The time
that it takes to refuse a message would then tell the table's size, to the row. So the process that
reads messages never holds a record, and this one is asked about records only within a deadline.
"""

import multiprocessing
import signal
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from flower_raco.arrays import Ints
from flower_raco.client.approvals import Approval, Approvals, Grant
from flower_raco.client.calculator import Calculator, matching_model
from flower_raco.client.deployed import write_fault
from flower_raco.client.site_file import SiteFile
from flower_raco.client.store import Kind
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.protocol import Round
from flower_raco.statistics.broadcast import Broadcast


class Worker:
    """A process that holds one approval's records and computes their noisy sums.

    Starting it builds and vets the model, and touches no record.
    """

    def __init__(self, approval: Approval, file: SiteFile) -> None:
        self.approval, self._settings = approval, _settings(file)
        self.loaded: set[tuple[str, Kind]] = set()
        """The tables in the process's memory, each as its training's id and its kind."""
        self._start(file, approval.grant)

    def _start(self, file: SiteFile, grant: Grant) -> None:
        self._line, theirs = multiprocessing.Pipe()
        spawning = multiprocessing.get_context("spawn")
        self._process = spawning.Process(target=_work, args=(theirs, file, grant), daemon=True)
        self._process.start()
        theirs.close()
        if objection := self._line.recv():
            self.stop()
            raise Refusal(Code.MODEL, objection)

    def serves(self, approval: Approval, file: SiteFile) -> bool:
        is_same = (approval.folder, _settings(file)) == (self.approval.folder, self._settings)
        return is_same and self._process.is_alive()

    def noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Have the process compute one round's noisy sums.

        Any failure ends the process, so that one kind cannot be told from another.
        """
        self.loaded = {each for each in self.loaded if each[0] == asked.training}
        self.loaded.add((asked.training, plan.release_in(asked.number).records))
        try:
            self._line.send((plan, asked, broadcast))
            ticks: Ints = self._line.recv()
        except (EOFError, OSError):
            self.stop()
            raise Refusal(Code.FAULT, "a round failed or was killed; see the site's log") from None
        return ticks

    def stop(self) -> None:
        """Kill the process.

        Freeing its memory takes a time that depends on the records, so a loaded worker must be
        stopped within a deadline.
        """
        self._line.close()
        self._process.kill()
        self._process.join()
        self.loaded = set()


def _settings(file: SiteFile) -> object:
    """The settings of a site file that a worker is started with."""
    return file.name, file.model, file.device


def calculator_for(file: SiteFile, grant: Grant) -> Calculator:
    model = matching_model(partial(file.own_model, of_app=grant.model), grant.plan)
    return Calculator(file.name, Approvals(file.serve.approvals), lambda plan: model)


def _work(line: Connection, file: SiteFile, grant: Grant) -> None:
    """Answer until the line closes, as it does when the serving process is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        calculator = calculator_for(file, grant)
    except Refusal as refusal:
        line.send(str(refusal))
        return
    line.send(None)
    with suppress(EOFError, ConnectionError):
        while True:
            asked = line.recv()
            try:
                ticks = calculator.noisy_sums(*asked)
            except Exception as error:
                write_fault(file.log, f"round {asked[1].number}", error)
                line.close()  # Exiting takes longer than a short round's deadline.
                return
            line.send(ticks)
