"""Answers a coordinator's messages at a node of Flower's simulation runtime.

The node follows the plan that it is invited to, as a real site does. So it works with any ServerApp
that runs one of this package's strategies.
"""

import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from filelock import FileLock
from flwr.app import Context, Message

from flower_raco.apps.run_config import SimulationInputs, require_nodes, seed_in
from flower_raco.coordinator.shared_folder import SharedFolder, TableNotes
from flower_raco.core.base.errors import DataWarning, UserError, listing
from flower_raco.core.base.files import write_atomically
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site.client_app import answer
from flower_raco.core.site.protocol import ENROL, Envelope, Invitation, Round
from flower_raco.core.site.site import Site
from flower_raco.core.spec.strata import NO_EARLIER_MODEL, START
from flower_raco.job.job import Job
from flower_raco.simulation.sites import InMemoryStore, Simulator
from flower_raco.simulation.tables import OwnerTables


@dataclass
class _Training:
    """What a process keeps of one training run between messages."""

    model: Model | None = None
    """The model, which the process's sites share."""
    sites: dict[int, Site] = field(default_factory=dict)
    """The sites that this process has answered for, by node id."""


_latest: dict[tuple[int, str], _Training] = {}
"""The latest training run, under the ids of its Flower run and of itself.

One Ray worker serves several nodes, and loads the app again for each message. This outlives it.
"""


def answer_as_simulated_site(
    inputs: SimulationInputs, message: Message, context: Context
) -> Message:
    """Return a simulated node's reply to an invitation or a round.

    Args:
        inputs: The job and the loaders that the app was made with.
        message: The coordinator's message, which names the folder that it shares with the sites.
        context: Flower's context for the node.
    """
    open_site = partial(_open_site, inputs, message)
    return answer(open_site, partial(_leave_fault, message), message, context)


def _shared_folder(message: Message, context: Context) -> SharedFolder:
    """Return the folder that a message names. A real node refuses, and so does a late one."""
    path = Path(message.metadata.group_id)
    is_real = "site" in context.node_config or "partition-id" not in context.node_config
    if is_real or not path.is_absolute():
        raise Refusal(Code.SIMULATION)
    if not path.is_dir():  # The run is over, and nothing would delete what the site stored.
        raise Refusal(Code.NOT_ENROLLED)
    return SharedFolder(path)


def _leave_fault(message: Message, context: Context, error: Exception) -> None:
    """Pass an error on to the data owner, who runs the ServerApp too."""
    is_expected = isinstance(error, UserError)
    details = str(error) if is_expected else "".join(traceback.format_exception(error))
    _shared_folder(message, context).leave_fault(details)


def _open_site(inputs: SimulationInputs, message: Message, context: Context) -> nullcontext[Site]:
    """Return the node's site. It is made on an invitation, or if this process has not got it."""
    folder, header = _shared_folder(message, context), Envelope.from_content(message.content).header
    if folder.fault:  # The coordinator is about to stop, and waits only for this reply.
        raise Refusal(Code.FAULT)
    plan_file, is_invitation = folder.path / "plan.json", message.metadata.message_type == ENROL
    if is_invitation:
        invitation = Invitation.from_bytes(header)
        write_atomically(plan_file, invitation.plan.text)
        key = context.run_id, invitation.training
    else:
        key = context.run_id, Round.from_bytes(header).training
    if key not in _latest:
        _latest.clear()
    training = _latest.setdefault(key, _Training())
    if is_invitation or context.node_id not in training.sites:
        plan = Plan.from_text(plan_file.read_text(encoding="utf-8"))
        site = _new_site(inputs, context, plan, folder, training, is_invitation)
        training.sites[context.node_id] = site
    return nullcontext(training.sites[context.node_id])


def _new_site(
    inputs: SimulationInputs,
    context: Context,
    plan: Plan,
    folder: SharedFolder,
    training: _Training,
    is_invitation: bool,
) -> Site:
    """Read a node's records, and return its site. The first node checks all the tables."""
    index, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    job = _following(inputs.job_for_sites(context), plan)
    require_nodes(plan.sites, nodes)
    tables = inputs.tables(job, context, nodes)
    if missing := set(plan.invited) - set(tables.names):
        raise UserError(
            f"the strategy waits for a site {min(missing)!r}, but the simulated sites are "
            f"{listing(map(repr, tables.names))}"
        )
    device = str(context.run_config.get("device", "auto"))
    training.model = training.model or job.model.build(job.data, device)
    simulator = Simulator(job.data, folder.path, seed_in(context), training.model)
    if is_invitation and index == 0:
        store = _check_tables(tables, simulator, folder)[index]
    else:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            store = tables.store(index, simulator)
    with FileLock(folder.path / ".lock"):  # Only one of the sites may create their ledger.
        ledger = simulator.ledger()
    return simulator.site(index, tables.names[index], store, ledger)


def _following(job: Job, plan: Plan) -> Job:
    """Return the app's job with the plan's data, since the ServerApp may have another job."""
    if any(START in crossing for crossing in plan.crossings):
        raise UserError(NO_EARLIER_MODEL.replace("a real site", "a site in Flower's simulation"))
    if plan.network and job.model.family.has_coefficients:
        raise UserError("the strategy trains a network; give simulation_apps a job with that model")
    federation = {
        "sites": job.federation.names or plan.invited or None,
        "held_out": any(release.records == "held_out" for release, _ in plan.releases),
    }
    sections = {
        "data": plan.data,
        "model": job.model if plan.network else ModelChoice(),
        "federation": job.federation.model_copy(update=federation),
    }
    return job.model_copy(update=sections)


def _check_tables(
    tables: OwnerTables, simulator: Simulator, folder: SharedFolder
) -> list[InMemoryStore]:
    """Return all the sites' records, so that repeats are refused, and leave notes on them."""
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
        stores = tables.stores(simulator)
    texts = list(dict.fromkeys(str(warning.message) for warning in caught))
    if tables.held_out and not tables.job.federation.held_out:
        texts.append("the held-out tables are not used, since the strategy lacks held_out=True")
    folder.leave_notes(TableNotes(warnings=texts, split=tables.reported_split))
    return stores
