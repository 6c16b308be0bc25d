"""Times a whole job on a real SuperLink and SuperNodes, beside Flower's own floor."""

import json
import tempfile
import time
from pathlib import Path

import flower_raco
from simulations.flower_processes import Flower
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


def run(steps: int, sites: int) -> str:
    with tempfile.TemporaryDirectory() as name, Flower(folder := Path(name)) as flower:
        _start_sites(flower, sites)
        changes = "--set", f"federation.sites={sites}", "--set", f"strategy.steps={steps}"
        for app in ("ours", "floor"):
            flower.call("flower-raco", "app", ADULT_JOB, "--out", app, *changes)
        exchanges = json.loads(
            flower.call("flower-raco", "plan", "ours/job.toml", "--json").stdout
        )["exchanges"]
        idle = _DO_NOTHING.format(sites=sites, exchanges=exchanges)
        (folder / "floor" / "app.py").write_text(idle)
        floor, log = _timed(flower, "floor")
        if "all exchanges done" not in log:
            raise SystemExit(log)
        ours, log = _timed(flower, "ours", "--run-config", f"out='{folder / 'run'}'")
        if not (folder / "run" / "report.json").exists():
            raise SystemExit(log)
        report = json.loads((folder / "run" / "report.json").read_text())
    return (
        f"{exchanges} exchanges with {sites} sites: flower-raco {ours:.0f} s, "
        f"a do-nothing app {floor:.0f} s, ratio {ours / floor:.2f}; "
        f"verdict {report['constraints'][0]['verdict']}"
    )


def _start_sites(flower: Flower, count: int) -> None:
    training, _ = flower_raco.load_adult()
    files = {f"site{at}": flower.folder / f"site{at}" / "site.toml" for at in range(count)}
    keys = []
    for at, (name, file) in enumerate(files.items()):
        training.iloc[at::count].to_csv(flower.folder / f"{name}.csv", index=False)
        options = "--name", name, "--data", f"{name}.csv", "--epsilon", 1, "--site", file
        keys.append(flower.call("flower-raco", "site", "init", *options).stdout)
    for name, file in files.items():
        file.write_text(file.read_text() + "".join(keys))
        flower.register(name)
        flower.start_node(name, file)


def _timed(flower: Flower, app: str, *options: str) -> tuple[float, str]:
    start = time.perf_counter()
    log = flower.flwr("run", app, "--stream", *options, timeout=7200)
    return time.perf_counter() - start, log
