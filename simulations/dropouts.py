"""A training that ten of thirty sites leave at different rounds, beside one on the twenty alone."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial

import numpy as np
import pandas as pd
from flwr.app import Context, Message

import flower_raco as raco
from flower_raco.analyses.strategy import strategy_for
from flower_raco.core.site.client_app import site_app
from flower_raco.core.site.protocol import RELEASE, Envelope, Round
from flower_raco.core.site.site import Site
from flower_raco.simulation.sites import Simulator
from flower_raco.simulation.tables import OwnerTables
from flower_raco.transport.in_process import InProcessGrid
from simulations.runner import Row, Runner, grid
from simulations.tables import ADULT_JOB

CASES = ("even", "skewed")
"""Sites are alike; or those that leave hold the youngest third of the people."""


class Deserted(InProcessGrid):
    """Each site in `leaving` is silent from its round on."""

    def __init__(self, sites: Sequence[Site], leaving: Mapping[int, int]) -> None:
        def open_site(context: Context) -> nullcontext[Site]:
            return nullcontext(sites[int(context.node_config["partition-id"])])

        super().__init__(site_app(open_site, lambda *_: None), len(sites))
        self._silent_from = {self.get_node_ids()[at]: number for at, number in leaving.items()}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        push = super().push_messages
        return [push([each])[0] if self._arrives(each) else "" for each in messages]

    def _arrives(self, message: Message) -> bool:
        if message.metadata.message_type != RELEASE:
            return True
        number = Round.from_bytes(Envelope.from_content(message.content).header).number
        return number < self._silent_from.get(message.metadata.dst_node_id, number + 1)


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(case=names, seed=runner.seeds(20))
    trials = runner.sweep("dropouts", partial(_trial, runner.quick), points)
    cases = trials.assign(loss=trials["alone"] - trials["accuracy"]).groupby("case", sort=False)
    summary = cases.agg(
        runs=("seed", "size"),
        within=("within", "sum"),
        met=("met", "sum"),
        charged_once=("charged_once", "sum"),
        exchanges=("exchanges", "mean"),
        accuracy=("accuracy", "mean"),
        alone=("alone", "mean"),
        worst_loss=("loss", "max"),
    )
    return summary.round(4).reset_index()


def _trial(quick: bool, case: str, seed: int) -> Row:
    count, staying, steps = (6, 4, 8) if quick else (30, 20, 17)
    job = raco.Job.load(ADULT_JOB, [f"strategy.steps={steps}", "constraints.1.on=records"])
    training, test = raco.load_adult()
    random = np.random.default_rng(seed)
    rows = training.sample(frac=1, random_state=seed)
    rows = rows.sort_values("age", ascending=False, kind="stable") if case == "skewed" else rows
    tables = [rows.iloc[some] for some in np.array_split(np.arange(len(rows)), count)]
    rounds = random.choice(np.arange(2, steps + 3), count - staying, replace=False).tolist()

    flexible = job.replace(federation={"sites": count, "min_sites": staying})
    owner_tables = OwnerTables(flexible, tables)
    simulator = Simulator(job.data, None, seed, job.model.build(job.data))
    stores = enumerate(zip(owner_tables.names, owner_tables.stores(simulator), strict=True))
    sites = [simulator.site(at, name, store, simulator.ledger()) for at, (name, store) in stores]
    deserted = Deserted(sites, dict(enumerate(rounds, staying)))
    trained = strategy_for(flexible).start(deserted, patience=0)
    assert trained.report["checked_sites"] == owner_tables.names[:staying]

    charges = []
    for site in sites:
        with closing(site.ledger) as ledger:
            charges.append(len(ledger.statement().charges))
    (exact,) = trained.evaluate(pd.concat(tables[:staying]))["constraints"]
    return {
        "within": exact["estimate"] <= exact["bound"],
        "met": trained.report["constraints"][0]["verdict"] == "met",
        "charged_once": charges == [1] * count,
        "exchanges": trained.report["exchanges"],
        "accuracy": trained.evaluate(test)["accuracy"]["estimate"],
        "alone": raco.fit(job, tables[:staying], seed=seed).evaluate(test)["accuracy"]["estimate"],
    }
