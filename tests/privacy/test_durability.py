"""What the ledger and other files ask of Windows and macOS, as far as Linux can show it."""

import sqlite3
import sys
from contextlib import closing
from pathlib import PureWindowsPath
from unittest.mock import Mock

from flower_raco.core.base.files import write_atomically
from flower_raco.core.privacy.ledger import Budget, Ledger

BUDGET = Budget(epsilon=1, delta=1e-5)


def test_a_ledger_opens_from_a_path_whose_uri_has_a_host(tmp_path, monkeypatch):
    Ledger.create(tmp_path / "ledger.sqlite", BUDGET).close()
    on_a_share = PureWindowsPath(r"\\server\share\ledger.sqlite").as_uri()
    monkeypatch.setattr(type(tmp_path), "as_uri", lambda _: on_a_share)
    with closing(Ledger(tmp_path / "ledger.sqlite")) as ledger:
        assert ledger.statement().budget == BUDGET


def test_a_ledger_asks_for_the_sync_that_empties_a_macs_drive_cache(tmp_path, monkeypatch):
    opened, connect = [], sqlite3.connect
    Ledger.create(tmp_path / "ledger.sqlite", BUDGET).close()
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: opened.append(connect(*a, **k)) or opened[-1]
    )
    with closing(Ledger(tmp_path / "ledger.sqlite")):
        assert opened[0].execute("PRAGMA fullfsync").fetchall() == [(1,)]


def test_a_file_and_its_folder_get_that_sync_on_macos(tmp_path, monkeypatch):
    fcntl = Mock()
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setitem(sys.modules, "fcntl", fcntl)
        write_atomically(tmp_path / "checkpoint", b"state")
    assert [call.args[1] for call in fcntl.fcntl.call_args_list] == [fcntl.F_FULLFSYNC] * 2
