"""Times the demo's job on real sites, beside a Flower app that does nothing on stock SuperNodes."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

import flower_raco
from flower_raco.core.site.approvals import Approvals
from simulations.flower_processes import Flower, wait_until
from simulations.tables import ADULT_JOB

# It polls as often as flower-raco does, so the floor is not that of Flower's slower default loop.
_DO_NOTHING = """
import time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {sites}:
        time.sleep(0.05)
    for _ in range({exchanges}):
        waiting = set(grid.push_messages([Message(RecordDict(), node, "train") for node in nodes]))
        while waiting:
            time.sleep(0.05)
            for reply in grid.pull_messages(list(waiting)):
                assert reply.has_content()
                waiting.remove(reply.metadata.reply_to_message_id)
    print("all exchanges done")
"""


def run(steps: int | None, sites: int) -> pd.DataFrame:
    """A row for each kind of node. Each has a SuperLink and sites of its own, started untimed."""
    changes = ["--set", f"federation.sites={sites}"]
    changes += ["--set", f"strategy.steps={steps}"] if steps else []
    training, _ = flower_raco.load_adult()
    tables = {f"site{at}": training.iloc[at::sites] for at in range(sites)}
    with tempfile.TemporaryDirectory() as name, Flower(Path(name)) as flower:
        for site, file in set_up(flower, tables).items():
            flower.call("flower-raco", "site", "approve", ADULT_JOB, *changes, "--site", file)
            flower.serve(site, file)
        wait_until(lambda: all("joined" in flower.log(s) for s in tables), 90, "the sites")
        rows = [_timed(flower, "serve", changes)]
    with tempfile.TemporaryDirectory() as name, Flower(Path(name)) as flower:
        for site, file in set_up(flower, tables).items():
            flower.start_node(site, file)
        wait_until(lambda: all("SuperNode ID" in flower.log(s) for s in tables), 90, "the sites")
        floor = _floor(flower, changes, sites, rows[0]["exchanges"])
        rows.append(_timed(flower, "supernode", changes))
    found = pd.DataFrame(rows).assign(floor_seconds=floor)
    return found.assign(ratio=found["seconds"] / floor).round(3)


def set_up(flower: Flower, tables: Mapping[str, pd.DataFrame], *options: object) -> dict[str, Path]:
    """A site file for each table, with its peers' keys pinned and its node admitted."""
    files, keys = {name: flower.folder / name / "site.toml" for name in tables}, []
    for name, file in files.items():
        tables[name].to_csv(flower.folder / f"{name}.csv", index=False)
        own = "--name", name, "--data", f"{name}.csv", "--site", file, "--epsilon", 1
        made = flower.call("flower-raco", "site", "init", *own, *flower.link_options, *options)
        keys.append(made.stdout)
    for file in files.values():
        file.write_text(file.read_text() + "".join(keys))
        flower.register(file)
    return files


def overruns_in(folder: Path) -> int:
    """Of all the sites that have a folder in this one."""
    kept = (Approvals(each) for each in folder.glob("*/approvals"))
    return sum(approval.use.overruns for each in kept for approval in each.all())


def _timed(flower: Flower, node: str, changes: list[str]) -> dict[str, object]:
    start, options = time.perf_counter(), ("--out", "run", *changes, *flower.link_options)
    flower.call("flower-raco", "coordinate", ADULT_JOB, *options, timeout=7200)
    seconds = time.perf_counter() - start
    report = json.loads((flower.folder / "run" / "report.json").read_text())
    return {
        "node": node,
        "exchanges": report["exchanges"],
        "verdict": report["constraints"][0]["verdict"],
        "overruns": overruns_in(flower.folder),
        "seconds": seconds,
    }


def _floor(flower: Flower, changes: list[str], sites: int, exchanges: object) -> float:
    flower.call("flower-raco", "app", ADULT_JOB, "--out", "floor", *changes)
    idle = _DO_NOTHING.format(sites=sites, exchanges=exchanges)
    (flower.folder / "floor" / "app.py").write_text(idle)
    start = time.perf_counter()
    log = flower.flwr("run", "floor", "--stream", timeout=7200)
    if "all exchanges done" not in log:
        raise SystemExit(log)
    return time.perf_counter() - start
