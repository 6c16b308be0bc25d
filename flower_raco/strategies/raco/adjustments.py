"""How the default RaCO-DP's Lagrange multipliers act: by penalties, or by logit offsets.

A *penalty* is what predicting a class adds to the loss of a record in a stratum (combination of
label and group). A *logit offset* is added to a class's bias, and so acts on all records alike.

An inequality that compares groups, or that bounds a precision, acts by penalties alone.

A floor on recall, or another bound on a single rate, favours the same class in every stratum. The
effect of a multiplier m is then known: the odds of that class rise by a factor of 1 + m. So log(1 +
m) is added to the biases at once, and only a small penalty is sent to the sites. This matters
because a high penalty on a few records would need a wide clipping norm, whose noise would ruin the
model.

If each group has such a bound on a rare label, the logit offset is the mean of the groups' values
of log(1 + m). Each group is then penalised by the distance of its own value from that mean.
"""

from typing import NamedTuple

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask

_MAX_PENALTY = 30.0
"""The cap on a penalty, averaged over a group. The multipliers of conflicting bounds stop here."""
_MAX_OFFSET_MOVE = 1.5
"""The most that an offset moves in a step. A measured density is not valid over a longer move."""
_MAX_OFFSET = 12.0
"""The cap on the logit offset for a rate that ignores labels. No observable rate needs more."""
_PENALTY_PER_OFFSET = 0.3
"""The penalty added for each unit of a logit offset. It acts even if opposing offsets cancel."""
_PENALTY_PER_DIFFERENCE = 5.0
"""A group's penalty for each unit by which its log(1 + m) exceeds the mean over the groups.

A difference of 3 is a factor of 20 in the odds, which needs a penalty of nearly that size.
"""
_RARE_SHARE = 0.1
"""Per-group bounds use a logit offset only if their rates count under this share of records.

With a larger share, the penalties stay low enough without an offset.
"""
_NEARLY_ALL = 0.9
"""The share of the records that the bounded groups must cover for a logit offset to be used.

It is below 1 because tiny groups have no bound.
"""
_MIN_COSINE = 0.999
"""The cosine above which two inequalities favour the same classes, allowing for rounding."""


class Adjustment(NamedTuple):
    """The penalties on the loss and the logit offsets that Lagrange multipliers cause.

    Both arrays may have an extra first axis, with an entry for each of the constraints'
    inequalities.
    """

    penalties: Floats
    """What predicting each class adds to a record's loss, as (strata, classes)."""
    offsets: Floats
    """What is added to each class's logit, for all records alike."""


class InequalityInfo(NamedTuple):
    """Which records the constraints' inequalities are about, as arrays with an entry for each."""

    constraint: Ints
    """The index of the inequality's constraint."""
    group_share: Floats
    """The share of all the records that are in the inequality's group, or its largest group."""
    rarity: Floats
    """The group's size over the size of the rate's denominator, or 0 if there is no penalty.

    For the recall of a label that one record in 20 has, the rarity is 20.
    """
    reads_label: Mask
    """Whether the inequality depends on the labels."""
    counts_predictions: Mask
    """Whether a rate's denominator depends on the predictions, as that of precision does.

    The inequality's gradient then changes with the predictions.
    """

    def select(self, indices: Ints) -> "InequalityInfo":
        """Return the information about some of the inequalities.

        Args:
            indices: The indices of the inequalities to keep.
        """
        return InequalityInfo(*(field[indices] for field in self))  # type: ignore[arg-type]


class MultiplierEffects:
    """Maps the Lagrange multipliers of some inequalities to loss penalties and logit offsets.

    Both are linear in the inequalities' strengths. The *strength* of an inequality is log(1 +
    multiplier) if it uses a logit offset, and otherwise the multiplier itself.

    Args:
        slopes: The gradient of each inequality's excess over its bound, with respect to the
            histogram of predictions, as (inequalities, strata, classes), centred over the classes.
        info: For each inequality, the groups that it covers and their size. No `rarity` may be 0.
        has_biases: Whether the model has biases, without which no offset can be used.
    """

    def __init__(self, slopes: Floats, info: InequalityInfo, has_biases: bool) -> None:
        self._info = info
        self.widest_gap = np.maximum(np.ptp(slopes, axis=2).max(axis=1), 1e-30)
        """For each inequality, the widest gap between two classes' slopes in any stratum."""
        self.unit_slopes = slopes = slopes / self.widest_gap[:, None, None]
        """The slopes, scaled so that each inequality's widest gap is 1."""
        summed, lengths = slopes.sum(axis=1), np.linalg.norm(slopes, axis=2).sum(axis=1)
        # A direction has length 1 only if the inequality favours the same classes in every stratum.
        directions = summed / np.maximum(lengths, 1e-30)[:, None]
        is_alike = (directions @ directions.T > _MIN_COSINE) & has_biases
        is_alike &= info.constraint[:, None] == info.constraint
        counted = info.group_share / info.rarity
        counted_by_alike = is_alike @ counted
        is_single_or_rare = (is_alike.sum(axis=1) == 1) | (counted_by_alike < _RARE_SHARE)
        covers_all = is_alike @ info.group_share > _NEARLY_ALL
        self.uses_offset: Mask = is_single_or_rare & covers_all & ~info.counts_predictions
        """Which inequalities act by a logit offset."""

        weights = self.uses_offset * counted / np.maximum(counted_by_alike, 1e-30)
        offsets = -(weights / np.maximum(np.ptp(summed, axis=1), 1e-30))[:, None] * summed
        # A penalty on most of the records would drown the signal from the others. So it is scaled
        # by the odds of a record not being counted, if those are below 1.
        small = _PENALTY_PER_OFFSET * (info.rarity - 1).clip(0, 1) * self.uses_offset
        differences = slopes - np.tensordot(is_alike * weights[:, None], slopes, 1)
        factors = np.where(self.uses_offset, _PENALTY_PER_DIFFERENCE, 1.0)
        penalties = small[:, None, None] * slopes + factors[:, None, None] * differences
        self.per_unit = Adjustment(penalties, offsets)
        """Each inequality's penalties and offsets at a strength of 1."""

    @property
    def caps(self) -> Floats:
        """The cap on each inequality's strength (its multiplier m, or log(1 + m) for an offset).

        The cap is higher for a rare label, since few records bear the penalty.
        """
        is_offset_only = self.uses_offset & ~self._info.reads_label
        by_penalty = self.strengths(_MAX_PENALTY * self._info.rarity)
        return np.where(is_offset_only, _MAX_OFFSET, by_penalty)

    def max_moves(self, strengths: Floats) -> Floats:
        """Return how far one step may change each inequality's strength.

        A strength is the multiplier m, or log(1 + m) for a logit offset. A penalty may about
        double.

        Args:
            strengths: The current strength of each inequality.
        """
        return np.where(self.uses_offset, _MAX_OFFSET_MOVE, np.sqrt(self._info.rarity) + strengths)

    def strengths(self, multipliers: Floats) -> Floats:
        """Return each multiplier m as a strength: log(1 + m) for a logit offset, and otherwise m.

        Args:
            multipliers: The Lagrange multiplier of each inequality.
        """
        return np.where(self.uses_offset, np.log1p(multipliers), multipliers)

    def multipliers(self, strengths: Floats) -> Floats:
        """Return each strength s as a multiplier: exp(s) - 1 for a logit offset, and otherwise s.

        Args:
            strengths: The strength of each inequality.
        """
        return np.where(self.uses_offset, np.expm1(strengths * self.uses_offset), strengths)

    def adjustment(self, strengths: Floats) -> Adjustment:
        """Return the loss penalties and logit offsets that all the inequalities cause together.

        Args:
            strengths: Each inequality's strength (its multiplier m, or log(1 + m) for a logit
                offset), or a change in that strength.
        """
        penalties, offsets = self.per_unit
        return Adjustment(np.tensordot(strengths, penalties, 1), strengths @ offsets)
