"""A site's own names for a job's columns, and its own spellings of their values."""

from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator

from flower_raco.data.marks import PLAIN, Marks
from flower_raco.data.values import Gathering
from flower_raco.settings import Settings, optional

if TYPE_CHECKING:
    import pandas as pd


class OwnColumn(Settings):
    """One entry of a site file's `[columns]`, which stands under the name that jobs use."""

    source: str | None = optional(key="from")
    """The column's name in the site's files."""
    spellings: Gathering = optional(())
    """For some values that jobs use, what the site's files have in their place."""

    def respelt(self, cells: "pd.Series", marks: Marks) -> "pd.Series":
        """The column in a job's spellings. Each cell is looked up alone, and others stay."""
        import numpy as np
        import pandas as pd

        from flower_raco.data import encoding, parsing
        from flower_raco.data.cells import stored

        words = [
            word.replace(".", marks.decimal) if np.isfinite(parsing.number(word, PLAIN)) else word
            for word in map(str, self.spellings)
        ]
        codes = encoding.codes(cells, self.spellings, marks).tolist()
        pairs = zip(codes, stored(cells), strict=True)
        each = (words[code] if code < len(words) else cell for code, cell in pairs)
        return pd.Series(np.fromiter(each, object, len(cells)), cells.index, object)


NameOrEntry = Annotated[
    OwnColumn, BeforeValidator(lambda given: {"from": given} if isinstance(given, str) else given)
]
