"""Sphinx settings for the manual, which `make docs` builds into docs/_build."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import click
import typer
from sphinx.application import Sphinx

from flower_raco.cli.main import app as command_line

project = html_title = "flower-raco"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "code"
highlight_language = "text"
smartquotes = False  # They would turn the "--" of an option into a dash.
myst_heading_anchors = 4
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings describe the types, and many hints are internal names.
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_copy_source = html_show_copyright = False

DOCS = Path(__file__).resolve().parent
ROOT_PAGES = {
    "overview": DOCS.parent / "README.md",
    "changelog": DOCS.parent / "CHANGELOG.md",
    "contributing": DOCS.parent / "CONTRIBUTING.md",
}
"""Placeholder pages in docs/, and the file that the site shows in place of each."""


def command_reference(context: click.Context) -> Iterator[str]:
    """Yield Markdown sections for the subcommands of a command, from their help texts."""
    for name in context.command.list_commands(context):
        command = context.command.get_command(context, name)
        inner = click.Context(command, context, name, help_option_names=[])
        yield f"{'#' * len(inner.command_path.split())} {inner.command_path}\n\n{command.help}\n"
        if isinstance(command, click.Group):
            yield from command_reference(inner)
            continue
        yield f"```\n{inner.command_path} {' '.join(command.collect_usage_pieces(inner))}\n```\n"
        yield "| Argument or option | Meaning |\n|---|---|"
        for flag, meaning in filter(None, (each.get_help_record(inner) for each in command.params)):
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{flag}`", meaning))
        yield ""


def relink(text: str, folder: Path) -> str:
    """Make the links of a page that lies in `folder` work from docs/."""
    placeholders = {file: DOCS / f"{name}.md" for name, file in ROOT_PAGES.items()}

    def moved(link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        return Path(os.path.relpath(placeholders.get(target, target), DOCS)).as_posix()

    return re.sub(r"(?<=\]\()(?!http)[\w./-]+(?=[#)])", moved, text)


def complete_page(app: Sphinx, name: str, source: list[str]) -> None:
    """Fill in the pages whose text comes from elsewhere, as Sphinx reads them."""
    if name in ROOT_PAGES:
        app.env.note_dependency(ROOT_PAGES[name])
        source[0] = relink(ROOT_PAGES[name].read_text(encoding="utf-8"), DOCS.parent)
    else:
        source[0] = relink(source[0], DOCS)
    if name == "commands":
        app.env.note_reread()
        context = click.Context(typer.main.get_command(command_line), info_name=project)
        source[0] += "\n" + "\n".join(command_reference(context))


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete_page)
