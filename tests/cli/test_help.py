"""Every help page is complete, and prints its text as it is written."""

import click
import pytest
import typer

from flower_raco.cli.main import app
from flower_raco.queries.asking import QUERIES


def commands_in(command, words=()):
    """Yield a command and all its subcommands, each with the words that call it."""
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands_in(inner, (*words, name))


COMMANDS = dict(commands_in(typer.main.get_command(app)))


def flattened(text):
    """Return the text on one line, without Markdown's backticks."""
    return " ".join(text.replace("`", "").split())


@pytest.fixture
def help_page(cli, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)  # So that no table cell is wrapped.

    def page(*words):
        shown = cli(*words, "--help")
        assert shown.status == 0
        return flattened(click.unstyle(shown.out))

    return page


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_page_shows_the_whole_help_of_the_command_and_of_each_parameter(help_page, words):
    command, page = COMMANDS[words], help_page(*words)
    assert "\\" not in page
    for part in (command, *command.params):
        assert part.help, part.name
        assert flattened(part.help) in page
    for inner in getattr(command, "commands", {}).values():
        assert flattened(inner.help.split("\n\n")[0]) in page


def test_text_in_square_brackets_is_kept(help_page):
    assert "cuda[:N]" in help_page("train")
    assert "[required]" in help_page("train")
    assert "[peers]" in help_page("site")


def test_every_command_is_listed_under_a_task(help_page):
    for words, command in COMMANDS.items():
        if words:
            assert f" {command.rich_help_panel} " in help_page(*words[:-1])


def test_every_query_is_a_command():
    assert all((name,) in COMMANDS for name in QUERIES), "call `add_query` in cli/train.py"
