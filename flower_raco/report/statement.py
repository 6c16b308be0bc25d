"""The privacy statement, in the words that the terminal and the report both use."""

from collections.abc import Sequence

from flower_raco.data.schema import Schema
from flower_raco.job.conditional import ConditionalPlan
from flower_raco.privacy.plan import Plan
from flower_raco.report.assessment import Json
from flower_raco.settings import FORMAT_VERSION
from flower_raco.statistics.registry import STATISTICS

DRAFTED = (
    "The job's bounds, categories and classes are public knowledge. They were drafted from private "
    'data. Once a person has checked them, take "drafted = true" out of the job.'
)


def schema_terms(schema: Schema, conditions: Sequence[str] = ()) -> Json:
    """The keys that mark an epsilon as conditional, on these conditions and on a draft."""
    listed = [*conditions, *[DRAFTED] * schema.drafted]
    return {"conditional": True, "conditions": listed} if listed else {}


def releases_of(plan: Plan) -> list[Json]:
    """All that leaves the sites, in enough detail for anyone to recompute epsilon."""
    return [
        {
            "name": release.name,
            "count": count,
            "mechanism": release.mechanism,
            "sample_rate": release.sample_rate,
            **release.noise.terms(plan, release),
            "records": release.records,
            "parts": [
                {
                    "statistic": part.statistic,
                    "shape": list(plan.shape(part.statistic)),
                    "sensitivity": plan.sensitivity(release, part.statistic),
                    "noise_scale": plan.scale(release, part.statistic),
                    "total_noise": plan.sigma(release, part.statistic),
                }
                for part in release.parts
            ],
        }
        for release, count in plan.releases
    ]


def title_of(part: Json) -> str:
    return STATISTICS[part["statistic"]].title


def conditional_terms(plan: ConditionalPlan) -> Json:
    """What a report or a forecast says of the published QOP's guarantee."""
    privacy, found = plan.job.privacy, plan.calibration
    release = {
        "name": "model",
        "count": 1,
        "mechanism": "wishart",
        "sample_rate": 1.0,
        "degrees_of_freedom": found.columns,
        "scale": found.variance,
        "dimension": found.assumed.dimension,
        "output_noise": found.output_sigma,
        "epsilons": list(found.epsilons),
        "deltas": list(found.deltas),
        "records": "training",
        "parts": [],
    }
    return {
        "format_version": FORMAT_VERSION,
        "epsilon": privacy.epsilon,
        "delta": privacy.delta,
        **schema_terms(plan.job.data, plan.conditions),
        "trust": "local",
        "colluders": 0,
        "person": None,
        "sites": 1,
        "exchanges": 0,
        "releases": [release],
    }


def noise(release: Json) -> str:
    if "noise_multiplier" in release:
        return f"multiplier {release['noise_multiplier']:.5g}"
    output = f", then Gaussian {release['output_noise']:.4g}" if release.get("output_noise") else ""
    return (
        f"scale {release['scale']:.5g}, {release['degrees_of_freedom']} degrees of freedom{output}"
    )


def cost(report: Json) -> str:
    conditional = "CONDITIONAL " if report.get("conditional") else ""
    figures = f"epsilon {report['epsilon']:g}, delta {report['delta']:g}"
    return f"{conditional}{figures} for each {unit(report)}"


def spent(report: Json) -> str:
    if report["epsilon"] is None:
        return "NOT PRIVATE: the noise was off."
    if not report["private"]:
        return f"NOT PRIVATE: a seed fixed the noise. Without it, this job costs {cost(report)}."
    return f"Privacy spent: {cost(report)}."


def conditions(report: Json) -> list[str]:
    assumed = [f"This conditional epsilon assumes: {each}" for each in report.get("conditions", [])]
    anchored = (
        f"The anchor, {report.get('anchor')}, is taken to be public. If it was trained on these "
        "records, its own privacy cost comes on top, and without one nothing is protected."
    )
    return [*assumed, anchored] if report.get("anchor") else assumed


def leaving(min_sites: int) -> str:
    return (
        f"The training may go on with as few as {min_sites} of the sites, and its spare rounds are "
        "charged whether or not they are used. Every total keeps all of its noise. Totals from "
        "before and after a site leaves show that site's own sums, under that noise."
    )


def departures(report: Json) -> list[str]:
    """Who left and when, and whom the verdicts are then about. Nothing, if no site left."""
    if not report.get("left"):
        return []

    def about(what: str, found: Json) -> str:
        checked = found["checked_sites"]
        return f"{what} about the records of {len(checked)} of the sites: {', '.join(checked)}."

    when = (f"{e['site']} in round {e['round']} ({e['release']})" for e in report["left"])
    said = [f"Sites that left: {', '.join(when)}.", about("The verdicts are", report)]
    if "held_out" in report and report["held_out"]["checked_sites"] != report["checked_sites"]:
        said.append(about("Those on held-out data are", report["held_out"]))
    return said


def unit(report: Json) -> str:
    return "person" if report["person"] else "record"


def trusted(trust: str, sites: int, colluders: int) -> str:
    if trust == "trusted":
        return (
            "The server is trusted: it sees each site's exact sums and adds the noise. "
            "The guarantee holds against everyone else."
        )
    if trust == "local" or sites - colluders <= 1:
        return "Nobody is trusted: each site adds all of the noise before anything leaves it."
    return (
        f"Each of the {sites} sites adds a share of the noise and masks its reply, so that the "
        f"server sees only the noisy total. The guarantee holds against the server together with "
        f"up to {colluders} of the sites; the others are trusted to add their share."
    )
