"""Rewrites the last section of privacy.md from the list that the report shows."""

import textwrap
from pathlib import Path

from flower_raco.report.not_covered import NOT_COVERED

PAGE = Path(__file__).with_name("privacy.md")
HEADING = "## What is not covered\n\n"


def page() -> str:
    items = (f"- **{what}.** {why}" for what, why in NOT_COVERED.items())
    lines = (textwrap.fill(i, 100, subsequent_indent="  ", break_on_hyphens=False) for i in items)
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
