"""Apply a constraint inside each *segment* of the records, such as each site or each product.

A constraint's `within` columns define the segments. Its inequalities are repeated for each segment,
with every rate counted over that segment's records alone, so nothing is compared across segments.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from flower_raco.constraints.algebra import Inequality, Rate
from flower_raco.core.base.arrays import Mask
from flower_raco.core.spec.strata import SITE, Partition


class Group(NamedTuple):
    """A group of records, or a segment.

    Attributes:
        name: Its name in reports, such as "sex F".
        members: The mask that selects its members' counts, by stratum and predicted class.
        is_undeclared: Whether it holds the records whose category is empty or undeclared.
    """

    name: str
    members: Mask
    is_undeclared: bool = False


def groups_of(partition: Partition, columns: Sequence[str], with_undeclared: bool) -> list[Group]:
    """Return the combinations of some columns' categories, then a group for the other records.

    Args:
        partition: The strata (combinations of label and group), which are split by `columns`.
        columns: The group columns. If the site is one of them, each site has its own last group.
        with_undeclared: Whether to include that last group.
    """
    groups = [Group(*each) for each in partition.groups(columns)]
    undeclared = partition.undeclared(columns)
    if undeclared and with_undeclared:
        name, members = undeclared
        if SITE not in columns:
            return [*groups, Group(name, members, is_undeclared=True)]
        for site, at_site in partition.groups([SITE]):
            groups.append(Group(f"{site}, {name}", members & at_site, is_undeclared=True))
    return groups


def restricted(inequalities: Iterable[Inequality], segment: Group) -> Iterator[Inequality]:
    """Yield each inequality with its rates counted over one segment's records.

    Args:
        inequalities: The inequalities over all the records.
        segment: The records to count, such as those of one site.
    """

    @cache  # A rate that several inequalities share must remain one rate.
    def inside(rate: Rate) -> Rate:
        group = segment.name if rate.group == "everyone" else f"{rate.group} within {segment.name}"
        is_undeclared = rate.is_undeclared or segment.is_undeclared
        among = rate.among & segment.members
        return Rate(
            rate.of, among, rate.what, group, is_undeclared, (segment.name, segment.members)
        )

    for each in inequalities:
        terms = [(weight, inside(rate)) for weight, rate in each.terms]
        over = inside(each.over) if each.over else None
        yield Inequality(f"{each.about} within {segment.name}", terms, each.offset, over)


def phrase_for(within: Sequence[str]) -> str:
    """Return words such as " within each site and product", or "" if there are no columns.

    Args:
        within: The columns that define the segments.
    """
    return " within each " + " and ".join(name.lstrip("@") for name in within) if within else ""
