"""Describing a site's approvals for its operator. Nothing here changes an approval."""

from flower_raco.core.privacy.plan import Plan
from flower_raco.core.site.approvals import Approval, Approvals


def unfinished_runs(approval: Approval) -> int:
    """Return how many runs have begun under an approval and not finished.

    Args:
        approval: A stored approval.
    """
    use = approval.use
    return len(use.begun) - len(use.finished)


def summarise(approval: Approval) -> dict[str, object]:
    """Return an approval's row in the table of `flower-raco site approvals`.

    Args:
        approval: A stored approval.
    """
    return {
        "name": approval.name,
        "job": approval.grant.title,
        "plan": approval.grant.plan.short_id,
        "epsilon": approval.grant.plan.epsilon,
        "approved": f"{approval.grant.approved_at.astimezone():%Y-%m-%d %H:%M}",
        "runs_left": approval.runs_left,
        "unfinished": unfinished_runs(approval),
        "overruns": approval.use.overruns,
    }


def replaced_by(approvals: Approvals, plan: Plan) -> list[Approval]:
    """Return the approvals that would lose unused runs to a new approval, the oldest first.

    Args:
        approvals: The site's approvals.
        plan: The plan that is about to be approved.
    """
    return [each for each in approvals.all() if each.grant.overlaps(plan) and each.runs_left]


def still_in_use(approvals: Approvals, plan: Plan, title: str) -> list[Approval]:
    """Find a job's earlier approvals whose stored records stay in use if it is approved again.

    Args:
        approvals: The site's approvals.
        plan: The plan that is about to be approved.
        title: The new approval's label: the job file, the command and its options.

    Returns:
        The approvals of the same plan that have an unfinished run, and the approvals with the same
        title but another plan that have an unfinished or unused run.
    """

    def stays_in_use(approval: Approval) -> bool:
        if approval.grant.overlaps(plan):
            return unfinished_runs(approval) > 0
        return approval.grant.title == title and unfinished_runs(approval) + approval.runs_left > 0

    return list(filter(stays_in_use, approvals.all()))
