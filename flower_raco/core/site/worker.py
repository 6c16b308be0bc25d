"""The separate process, or worker, in which `flower-raco site serve` holds a site's records.

The threat is that a process keeps traces of its work. For example, it allocates memory faster after
it has freed a large table. The time that it then takes to refuse a message would reveal the table's
size, to the row. So the process that reads messages never holds a record, and the worker is asked
about records only in steps that are padded to a fixed time (a deadline).

`Worker` is the serving process's handle on a worker. `run_worker` is what the worker itself runs.
"""

import multiprocessing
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

    Creating a worker starts the process. It builds and validates the model, and computes each kind
    of noisy sum once on a synthetic row. None of that touches a record, so its duration need not be
    hidden.

    Args:
        approval: The approval whose records the process will hold.
        file: The site file.

    Attributes:
        loaded: Which sets of records are in the process's memory.
    """

    def __init__(self, approval: Approval, file: SiteFile) -> None:
        self.approval, self._settings = approval, _worker_settings(file)
        self.loaded: set[SummationKey] = set()
        self.start(file, approval.grant)

    def start(self, file: SiteFile, grant: Grant) -> None:
        """Start the worker process, open a pipe to it, and wait until it is ready.

        Args:
            file: The site file.
            grant: What the operator approved.

        Raises:
            Refusal: If the process refuses the model, an encoder or the machine, or if it fails.
        """
        self.pipe, far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=run_worker, args=(far_end, file, grant), daemon=True)
        self.process.start()
        far_end.close()
        try:
            objection = self.pipe.recv()
        except (EOFError, OSError):
            objection = Code.FAULT, "a new worker process failed or was killed; see the site's log"
        if objection:
            self.stop()
            raise Refusal(*objection)

    def serves(self, approval: Approval, file: SiteFile) -> bool:
        """Return whether the process is alive, and was started for this approval and settings.

        Args:
            approval: The approval of the run at hand.
            file: The site file as it is now.
        """
        is_same = approval.folder == self.approval.folder
        return is_same and _worker_settings(file) == self._settings and self.process.is_alive()

    def noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Return one round's noisy sums, computed by the process.

        Call this inside `Service.deadline`, which hides how long it takes. Any failure ends the
        process, so that a coordinator cannot tell one kind from another.

        Args:
            plan: The run's plan.
            asked: The round's header.
            broadcast: The round's public state.

        Raises:
            Refusal: If the round failed, or the process was killed.
        """
        self.loaded = {each for each in self.loaded if each.training == asked.training}
        self.loaded.add(SummationKey.of(plan, asked))
        try:
            self.pipe.send((plan, asked, broadcast))
            sums: Ints = self.pipe.recv()
        except (EOFError, OSError):
            self.stop()
            raise Refusal(Code.FAULT, "a round failed or was killed; see the site's log") from None
        return sums

    def stop(self) -> None:
        """Kill the process.

        The time that freeing its memory takes depends on the records. So a worker that has loaded
        any must be stopped inside `Service.deadline`, which hides that time.
        """
        self.pipe.close()
        self.process.kill()
        self.process.join()
        self.loaded = set()


def _worker_settings(file: SiteFile) -> object:
    """Return the site file's settings whose change requires a new worker."""
    return file.name, file.model, file.device, file.allow_value_dependent_networks


def run_worker(pipe: Connection, file: SiteFile, grant: Grant) -> None:
    """Build the model, then compute noisy sums on request. This is a worker's main function.

    The first thing sent is None if the worker is ready, or else a refusal's code and details.

    Args:
        pipe: The connection to the serving process.
        file: The site file.
        grant: What the operator approved.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with closing(pipe), ExitStack() as stack:
        try:
            run = stack.enter_context(flushing_thread())
            calculator = calculator_for(file, grant, run)
            run(partial(warm_up, grant.plan, calculator.own_model(grant.plan)))
            Approvals(file.serve.approvals).all()  # Parse the grants now, outside any deadline.
        except UserError as error:
            pipe.send((error.code if isinstance(error, Refusal) else Code.FAULT, str(error)))
        except Exception as error:
            write_fault(file.log, "the worker's start", error)
        else:
            pipe.send(None)
            _answer_rounds(pipe, file, calculator, run)


def calculator_for(file: SiteFile, grant: Grant, run: Runner) -> Calculator:
    """Build and validate an approval's model. No record is read.

    Args:
        file: The site file.
        grant: What the operator approved.
        run: Runs a function in the thread that will compute the rounds. The model's kernels must be
            tested in that thread. The model is built outside it, because flushing subnormal numbers
            could change its frozen values.

    Returns:
        A calculator that uses the model on the approval's records.

    Raises:
        Refusal: If the model is not the plan's, or the model or an encoder is unsafe.
    """

    def own_model(plan: Plan) -> Model:
        model = file.own_model(plan, default=grant.model)
        run(model.prepare)
        return model

    model = matching_model(own_model, grant.plan)
    run(partial(file.require_servable, model))
    if not grant.encoders_vetted:  # Validate the encoders that made the snapshot before serving it.
        file.ready_embedder(grant.plan.data, for_stored_run=True)
    return Calculator(file.name, Approvals(file.serve.approvals), lambda plan: model)


def _answer_rounds(pipe: Connection, file: SiteFile, calculator: Calculator, run: Runner) -> None:
    """Send each round's noisy sums until a round fails or the parent process's pipe closes."""
    with suppress(EOFError, ConnectionError):
        while True:
            plan, asked, broadcast = pipe.recv()
            try:
                sums = run(partial(calculator.noisy_sums, plan, asked, broadcast))
            except Exception as error:
                write_fault(file.log, f"round {asked.number}", error)
                pipe.close()  # Report the failure now: exiting can outlast a short deadline.
                return
            pipe.send(sums)
