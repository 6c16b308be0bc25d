"""Showing a site's operator everything that a plan asks of the data, before it is approved."""

from collections.abc import Iterator, Mapping

from rich.console import Group
from rich.text import Text

from flower_raco.core.base.errors import listing
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.interactions import picked_count
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import described_values
from flower_raco.job.job import Job
from flower_raco.report.guarantee import guarantee_of
from flower_raco.report.text import plain, table


def show_proposal(
    job: Job, plan: Plan, model: ModelChoice, pins: Mapping[str, bool], own: str
) -> Group:
    """Return tables of a plan's columns, privacy terms and noisy sums, to print with rich.

    Args:
        job: The job from which the plan was made.
        plan: What the site would agree to.
        model: The model that the site would run.
        pins: For each peer under the site's `[peers]`, whether the key that it uses for `site
            serve` is listed.
        own: The site's name.
    """
    return Group(
        plain(f"Plan {plan.short_id}", "bold"),
        table(("Column", "Used as", "Values"), _columns(plan)),
        "",
        table(("Term", "In this plan"), _terms(plan, model, _peers(plan, pins, own))),
        "",
        releases(plan),
        plain(_not_binding(job)),
        "",
    )


def releases(plan: Plan) -> Group:
    """Return a table of every sum that a plan asks for, with notes on what they read and show.

    Args:
        plan: The plan to describe.
    """
    rows: list[tuple[object, ...]] = []
    guarantee = guarantee_of(plan)
    for release in guarantee.releases:
        noise = f"{release.mechanism.capitalize()}, {release.noise}"
        rate = f"{100 * release.sample_rate:g}%"
        sums = "\n".join(part.title for part in release.parts)
        records = "HELD-OUT" if release.records == "held_out" else "training"
        if plan.set_aside and release.records == "training":
            records += f": {release.split}"
        rows.append((release.name, f"{release.count:,}", records, rate, Text(sums), noise))
    readers = [repr(each.name) for each in guarantee.releases if each.records == "held_out"]
    held_out = "The plan does not read the held-out table."
    if readers:
        held_out = f"The plan also reads any held-out table, in the release {', '.join(readers)}."
    by_site = f"THIS SITE'S STATISTICS ARE SHOWN TO THE OTHERS. {guarantee.by_site_note}"
    return Group(
        table(("Release", "Times", "Table", "Sample", "Sums", "Noise"), rows),
        "",
        *([plain(guarantee.split_note), Text()] if plan.set_aside else []),
        *([plain(by_site, "bold"), Text()] if plan.shows_sites else []),
        plain(held_out, "bold" if readers else ""),
        "",
    )


def _not_binding(job: Job) -> str:
    """Explain that an approval fixes the noisy sums, but not the job's algorithm or constraints."""
    text = (
        "An approval binds the coordinator to the tables above, and to nothing else in the job. "
        "With these noisy sums it can use any strategy, parameters, constraints or bounds, and "
        "this site cannot tell."
    )
    titles = dict.fromkeys(constraint.title for constraint in job.constraints)
    return f"{text} The job's stated constraints are {listing(titles)}." if titles else text


def _columns(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the uses and the declared values of each column that the plan reads."""
    schema = plan.data
    yield schema.label, "label" if schema.labelled else "not read", _labels(schema)
    if external := schema.external:
        yield from ((name, "a model's scores", "probabilities") for name in external.scores)
        if external.predictions is not None:
            yield external.predictions, "a model's predictions", "the label's classes"
    if schema.person_column:
        yield schema.person_column, "person", "identifies a person, and never leaves the site"
    if weight := schema.weight:
        yield (
            weight.column,
            "weight",
            f"0 to {weight.max:g}; a row without a positive one is left out",
        )
    for spec in schema.inputs.arrays if schema.inputs else ():
        yield spec.column, "input", f"arrays of shape {list(spec.shape)}"
    groups = {name for group_columns in plan.crossings for name in group_columns}
    curves, indicators = set(schema.curves), schema.indicators
    pairable = schema.pairable if schema.interactions else {}
    for name, column in schema.columns.items():
        uses = (
            ["feature"] * column.feature
            + ["shape function"] * (name in curves)
            + ["pairs"] * (name in pairable)
            + ["blanks"] * (name in indicators)
            + ["groups"] * (name in groups)
        )
        source = "" if column.source is None else f", from {column.source}"
        yield name + source, ", ".join(uses) or "unused", column.summary
    for name, clusters in schema.cluster_columns.items():
        for entry, column in clusters.columns.items():
            yield column.reads(entry), f"the clusters of {name}", column.summary


def _labels(schema: Schema) -> str:
    """Describe the label's classes, or its range if the label is a number."""
    unit = f", in {schema.unit}" if schema.unit else ""
    if schema.classes:
        return ", ".join(described_values(schema.classes)) + unit
    return "{:g} to {:g}".format(*schema.span) + unit


def _terms(plan: Plan, model: ModelChoice, peers: str) -> Iterator[tuple[str, str]]:
    """Yield table rows on the plan's model, peers, trust mode, privacy unit and rounds."""
    size = f", {plan.network.size:,} trained parameters" if plan.network else ""
    external = plan.data.external and f"external: {plan.data.external.summary}. No code is run."
    yield "Model", external or f"{model.factory or model.kind}{size}"
    if count := plan.data.interactions:
        picked = picked_count(plan.data)
        yield "Interactions", f"at most {count}, among any {picked} of the columns marked “pairs”"
    if plan.data.costs:
        rows = ", ".join(f"[{', '.join(f'{cost:g}' for cost in row)}]" for row in plan.data.costs)
        yield "Costs", f"for each label, of each prediction: {rows}"
    yield "Peers", peers
    guarantee = guarantee_of(plan)
    yield "Trust", guarantee.trust_note
    if plan.min_sites:
        yield "Dropouts", guarantee.dropout_rule_note
    yield "Protects", f"each {guarantee.unit}"
    yield "Rounds", f"{plan.rounds:,}"


def _peers(plan: Plan, pins: Mapping[str, bool], own: str) -> str:
    """List the plan's sites other than `own`, and which of their keys are under its `[peers]`."""

    def pinned(name: str) -> str:
        if name not in pins:
            return f"{name} (no key)"
        return f"{name} (key pinned, {'serves' if pins[name] else 'may be a SuperNode'})"

    if not plan.invited:
        return f"{plan.sites - 1}, unnamed; pinned: {', '.join(map(pinned, pins)) or 'none'}"
    return ", ".join(pinned(name) for name in plan.invited if name != own) or "none"
