"""The process in which a serving site keeps its records.

A process remembers its work: after freeing a large table, for one, it allocates faster. The time
that it takes to refuse a message would then tell the table's size, to the row. So the process that
reads messages never holds a record, and this one is asked about records only within a deadline.
"""

import multiprocessing
import operator
import signal
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection

from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site.approvals import Approval, Approvals, Grant
from flower_raco.core.site.client_app import write_fault
from flower_raco.core.site.deadlines import warm_up
from flower_raco.core.site.protocol import Round
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.subnormals import Runner, flushing_thread
from flower_raco.core.site.summation import Calculator, SummationKey, matching_model
from flower_raco.core.statistics.broadcast import Broadcast


class Worker:
    """A process that holds one approval's records and computes their noisy sums.

    Starting it builds and vets the model, and makes each kind of release on a synthetic row. That
    touches no record, and so needs no deadline.
    """

    def __init__(self, approval: Approval, file: SiteFile) -> None:
        self.approval, self._settings = approval, _settings(file)
        self.loaded: set[SummationKey] = set()
        """The records in the process's memory."""
        self._start(file, approval.grant)

    def _start(self, file: SiteFile, grant: Grant) -> None:
        self._line, theirs = multiprocessing.Pipe()
        spawning = multiprocessing.get_context("spawn")
        self._process = spawning.Process(target=_work, args=(theirs, file, grant), daemon=True)
        self._process.start()
        theirs.close()
        try:
            objection = self._line.recv()
        except (EOFError, OSError):
            objection = Code.FAULT, "a new worker failed or was killed; see the site's log"
        if objection:
            self.stop()
            raise Refusal(*objection)

    def serves(self, approval: Approval, file: SiteFile) -> bool:
        is_same = (approval.folder, _settings(file)) == (self.approval.folder, self._settings)
        return is_same and self._process.is_alive()

    def noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Have the process compute one round's noisy sums.

        Any failure ends the process, so that one kind cannot be told from another.
        """
        self.loaded = {each for each in self.loaded if each.training == asked.training}
        self.loaded.add(SummationKey.of(plan, asked))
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
    return file.name, file.model, file.device, file.allow_value_dependent_networks


def calculator_for(file: SiteFile, grant: Grant, run: Runner = operator.call) -> Calculator:
    """Build an approval's model, and the calculator that uses it.

    Args:
        file: The site file.
        grant: What the operator approved.
        run: Runs work in the thread that will compute the rounds, where the model's kernels must be
            tested. The model is built outside it, since flushing could change its frozen values.
    """

    def own_model(plan: Plan) -> Model:
        model = file.own_model(plan, of_app=grant.model)
        run(model.prepare)
        return model

    model = matching_model(own_model, grant.plan)
    run(partial(file.require_servable, model))
    if not grant.encoders_vetted:
        _require_sound_encoders(file, grant.plan)
    return Calculator(file.name, Approvals(file.serve.approvals), lambda plan: model)


def _require_sound_encoders(file: SiteFile, plan: Plan) -> None:
    """Vet the encoders behind a snapshot that was stored without that."""
    try:
        file.embedder(may_download=False).require_ready(plan.data)
    except UserError as error:
        raise Refusal(Code.ENCODER, str(error)) from None


def _work(line: Connection, file: SiteFile, grant: Grant) -> None:
    """Get ready, say so or object, and then answer the serving process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with closing(line), ExitStack() as stack:
        try:
            run = stack.enter_context(flushing_thread())
            calculator = calculator_for(file, grant, run)
            run(partial(warm_up, grant.plan, calculator.own_model(grant.plan)))
            Approvals(file.serve.approvals).all()  # The first round finds the grants parsed.
        except UserError as error:
            line.send((error.code if isinstance(error, Refusal) else Code.FAULT, str(error)))
        except Exception as error:
            write_fault(file.log, "the worker's start", error)
        else:
            line.send(None)
            _answer(line, file, calculator, run)


def _answer(line: Connection, file: SiteFile, calculator: Calculator, run: Runner) -> None:
    """Answer until the line closes, as it does when the serving process is killed."""
    with suppress(EOFError, ConnectionError):
        while True:
            plan, asked, broadcast = line.recv()
            try:
                ticks = run(partial(calculator.noisy_sums, plan, asked, broadcast))
            except Exception as error:
                write_fault(file.log, f"round {asked.number}", error)
                line.close()  # Exiting takes longer than a short round's deadline.
                return
            line.send(ticks)
