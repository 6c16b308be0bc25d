"""How a file is written."""

from typing import Literal

from flower_raco.data.schema import Encoding
from flower_raco.settings import Count, Settings

Separator = Literal[",", ";", "\t", "|"]


class Layout(Settings):
    separator: Separator = ","
    header_row: Count = 1
    sheet: str | None = None
    encoding: Encoding = "utf-8"
