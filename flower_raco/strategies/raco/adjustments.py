"""How the default RaCO-DP's multipliers act on the model: by penalties, or by logit offsets.

A *penalty* is what predicting a class adds to the loss of a record in a stratum. A *logit offset*
is added to a class's bias, and so acts on all records alike.

An inequality that compares groups, or that bounds a precision, acts by penalties alone.

A floor on recall, or another bound on a single rate, favours the same class in every stratum. The
effect of a multiplier m is then known: the odds of that class rise by a factor of 1 + m. So
log(1 + m) is added to the biases at once, and only a small penalty is sent. This matters because a
high penalty on a few records would need a wide clipping norm, whose noise would ruin the model.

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
"""The cap on the offset for a rate over all labels. It suffices for any observable outcome."""
_PENALTY_PER_OFFSET = 0.3
"""The penalty sent with each unit of an offset. It still acts where opposing offsets cancel."""
_PENALTY_PER_DIFFERENCE = 5.0
"""A group's penalty for each unit by which its log(1 + m) exceeds the mean over the groups.

A difference of 3 is a factor of 20 in the odds, which needs a penalty of nearly that size.
"""
_RARE_SHARE = 0.1
"""Bounds in each group use an offset only if they count less than this share of the records.

With a larger share, the penalties stay low enough without an offset.
"""
_NEARLY_ALL = 0.9
"""The share of the records that the groups must cover for an offset. Tiny groups have no bound."""
_MIN_COSINE = 0.999
"""The cosine above which two inequalities favour the same classes, allowing for rounding."""


class Adjustment(NamedTuple):
    """What multipliers do to a model. Both arrays may have a first axis for the inequalities."""

    penalties: Floats
    """What predicting each class adds to a record's loss, as (strata, classes)."""
    offsets: Floats
    """What is added to each class's logit, for all records alike."""


class InequalityInfo(NamedTuple):
    """Which records some inequalities are about. Each array has an entry for each inequality."""

    constraint: Ints
    """The index of the inequality's constraint."""
    group_share: Floats
    """The share of all the records that are in the inequality's group, or its largest group."""
    rarity: Floats
    """One over the share of that group that the rate counts, or 0 if there is to be no penalty.

    For the recall of a label that one record in 20 has, the rarity is 20.
    """
    reads_label: Mask
    """Whether the inequality depends on the labels."""
    counts_predictions: Mask
    """Whether a denominator depends on the predictions, so that the slopes change with them."""

    def select(self, indices: Ints) -> "InequalityInfo":
        """Return the information about some of the inequalities.

        Args:
            indices: The indices of the inequalities to keep.
        """
        return InequalityInfo(*(field[indices] for field in self))  # type: ignore[arg-type]


class MultiplierEffects:
    """The penalties and logit offsets of some inequalities, as linear functions of their strengths.

    The *strength* of an inequality is log(1 + multiplier) if it uses a logit offset, and otherwise
    the multiplier itself.

    Args:
        slopes: The gradients of the inequalities' excesses with respect to the histogram, as
            (inequalities, strata, classes), centred over the classes.
        info: Which records the inequalities are about. No `rarity` may be 0.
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
        """Each inequality's highest strength. A rare label's is higher, since few records pay."""
        is_offset_only = self.uses_offset & ~self._info.reads_label
        by_penalty = self.strengths(_MAX_PENALTY * self._info.rarity)
        return np.where(is_offset_only, _MAX_OFFSET, by_penalty)

    def max_moves(self, strengths: Floats) -> Floats:
        """Return how far one step may change each strength. A penalty may about double.

        Args:
            strengths: The current strength of each inequality.
        """
        return np.where(self.uses_offset, _MAX_OFFSET_MOVE, np.sqrt(self._info.rarity) + strengths)

    def strengths(self, multipliers: Floats) -> Floats:
        """Return the strengths that correspond to some multipliers.

        Args:
            multipliers: The Lagrange multiplier of each inequality.
        """
        return np.where(self.uses_offset, np.log1p(multipliers), multipliers)

    def multipliers(self, strengths: Floats) -> Floats:
        """Return the Lagrange multipliers that correspond to some strengths.

        Args:
            strengths: The strength of each inequality.
        """
        return np.where(self.uses_offset, np.expm1(strengths * self.uses_offset), strengths)

    def adjustment(self, strengths: Floats) -> Adjustment:
        """Return the penalties and offsets of all the inequalities together.

        Args:
            strengths: The strength of each inequality, or a change in it.
        """
        penalties, offsets = self.per_unit
        return Adjustment(np.tensordot(strengths, penalties, 1), strengths @ offsets)
