"""How a file is written."""

from typing import Literal

from flower_raco.data.schema import Encoding, Header
from flower_raco.settings import Count, Settings

Separator = Literal[",", ";", "\t", "|"]


class Layout(Settings):
    separator: Separator = ","
    header_row: Count = 1
    """The row of the header or, with `header`, of the first record."""
    header: Header = ()
    sheet: str | None = None
    encoding: Encoding = "utf-8"
