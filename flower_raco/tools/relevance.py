"""Measure what each column of a private table tells about its label, for the drafts of `init`.

This reads private data directly, so nothing here is covered by the privacy guarantee.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec.columns import ListColumn, NumberColumn
from flower_raco.core.spec.schema import PIECES

MIN_COLUMNS = 8
"""The fewest columns that a draft keeps. Fewer seldom trained better, and often worse."""
_COST_OF_A_PARAMETER = 2.0
"""What a column must explain for each of its parameters, in variances of the label.

This is Akaike's criterion. A column that has nothing to do with the label explains 1 on average.
"""
_FITTED_SHARE = 1 / 3
"""The share of a chosen column's effect that is taken out of the label before the next choice.

That makes a near copy of the column less attractive. Taking out all of it would also drop columns
that are correlated with it, but that still help under privacy noise.
"""
_MAX_ROWS, _MAX_OUTCOMES = 100_000, 10
"""The most rows that are examined, and the most classes. The rarest classes are not examined."""
_SUSPECTS, _LEAVES = 5, 16
"""How many of the strongest columns are tested for giving the label away, and with what trees."""
_GIVES_AWAY = 0.8
"""A column gives the label away if it explains this share of its variance on other rows.

For two classes, that is an AUC of about 0.98.
"""


@dataclass(frozen=True, eq=False)
class Relevance:
    """How much each feature column of a table tells about the label.

    Attributes:
        parsed: The table, with the drafted schema.
    """

    parsed: ParsedTable

    def worth_keeping(self) -> list[str]:
        """Return the columns that explain more of the label than their parameters cost.

        They are chosen one at a time, by what they add to those before. At least `MIN_COLUMNS` are
        kept, and so is any column of a kind that cannot be measured.
        """
        residuals, candidates, chosen = self._outcomes.copy(), list(self._groupings), list[str]()
        while candidates:
            gains = {name: self._gain(name, residuals) for name in candidates}
            best = max(gains, key=gains.__getitem__)
            if gains[best] < 0 and len(chosen) >= MIN_COLUMNS:
                break
            chosen.append(best)
            for groups in self._groupings[best]:
                residuals -= _FITTED_SHARE * _means(groups, residuals)[groups]
            # A gain seldom grows, so dropping the hopeless columns keeps a wide table quick.
            ranked = sorted(set(gains) - {best}, key=lambda name: (-gains[name], name))
            candidates = [
                name for at, name in enumerate(ranked) if at < MIN_COLUMNS or gains[name] > 0
            ]
        return chosen + [
            name for name in self.parsed.schema.features if name not in self._groupings
        ]

    def giving_the_label_away(self) -> Iterator[str]:
        """Yield each column that alone predicts the label almost perfectly, on unseen rows."""
        from sklearn.model_selection import KFold, cross_val_predict
        from sklearn.tree import DecisionTreeRegressor

        outcomes, folds = self._outcomes, KFold(2, shuffle=True, random_state=0)
        strongest = sorted(self._groupings, key=lambda name: -self._gain(name, outcomes))
        for name in strongest[: _SUSPECTS if len(outcomes) > _LEAVES else 0]:
            column, groups = self.parsed.schema.columns[name], self._groupings[name]
            inputs = np.column_stack(groups)
            if isinstance(column, NumberColumn):
                amounts = self.parsed.column(name)[self._rows]
                inputs = np.column_stack([inputs, np.argsort(np.argsort(amounts))])
            tree = DecisionTreeRegressor(
                max_leaf_nodes=max(_LEAVES, 2 * len(column.declared)), random_state=0
            )
            predicted = cross_val_predict(tree, inputs, outcomes, cv=folds).reshape(outcomes.shape)
            if ((outcomes - predicted) ** 2).sum() < (1 - _GIVES_AWAY) * (outcomes**2).sum():
                yield name

    @cached_property
    def _rows(self) -> Ints:
        """The indices of the labelled rows, or of an even sample of them."""
        parsed = self.parsed
        is_labelled: Mask = (
            np.isfinite(parsed.targets)
            if parsed.schema.range
            else parsed.labels < len(parsed.schema.classes)
        )
        rows = np.flatnonzero(is_labelled)
        return rows[:: len(rows) // _MAX_ROWS + 1]

    @cached_property
    def _outcomes(self) -> Floats:
        """The centred label, as (rows, outcomes): a number, or an indicator for each class."""
        schema = self.parsed.schema
        if schema.range:
            outcomes = self.parsed.targets[self._rows, None].clip(*schema.range)
        else:
            labels = self.parsed.labels[self._rows]
            commonest = np.argsort(-np.bincount(labels))[: min(schema.outputs, _MAX_OUTCOMES)]
            outcomes = (labels[:, None] == commonest).astype(np.float64)
        return np.asarray(outcomes - outcomes.mean(axis=0))

    @cached_property
    def _groupings(self) -> dict[str, list[Ints]]:
        """For each feature column, each row's group: its category, or its number's quantile.

        A list has a grouping for each of its values, and a number or a category has one.
        """
        groupings = {}
        for name, column in self.parsed.schema.features.items():
            values = self.parsed.column(name)[self._rows]
            if isinstance(column, ListColumn):
                column.encode(values, features := np.zeros((len(values), column.width)))
                groupings[name] = list(features.T[:-1].astype(np.int64))
            elif isinstance(column, NumberColumn):
                amounts = column.amounts(values)
                filled = np.append(amounts[~np.isnan(amounts)], column.ends)
                cuts = np.quantile(filled, np.arange(1, PIECES) / PIECES, method="lower")
                others = PIECES + column.codes(values)
                groupings[name] = [
                    np.where(np.isnan(amounts), others, np.searchsorted(cuts, amounts))
                ]
            elif column.categories:
                groupings[name] = [values]
        return groupings

    def _gain(self, name: str, residuals: Floats) -> float:
        """Return how much of the residuals a column explains, less the cost of its parameters."""
        gain, variance = 0.0, max((residuals**2).mean(), 1e-300)
        for groups in self._groupings[name]:
            sizes = np.bincount(groups)
            explained = sizes @ (_means(groups, residuals) ** 2).mean(axis=1) / variance
            gain += explained - _COST_OF_A_PARAMETER * (np.count_nonzero(sizes) - 1)
        return gain - _COST_OF_A_PARAMETER  # Each column also spreads the clipping norm thinner.


def _means(groups: Ints, values: Floats) -> Floats:
    """Return each group's mean of each column of `values`, as (groups, columns)."""
    sums = np.column_stack([np.bincount(groups, each) for each in values.T])
    return np.asarray(sums / np.bincount(groups).clip(min=1)[:, None])
