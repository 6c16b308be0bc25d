"""The privacy statement, in the words that the terminal and the report both use."""

from flower_raco.privacy.plan import Plan
from flower_raco.report.assessment import Json

STATISTICS = {
    "sizes": "cell sizes",
    "moments": "feature moments",
    "gradient": "clipped gradient",
    "clip_count": "count of large gradients",
    "histogram": "histogram of predictions",
    "soft_histogram": "histogram of probabilities",
}

NOT_COVERED = (
    "Code that a site has not vetted. Whoever submits a Flower run supplies the code that runs at "
    "each site, and a site's limits bind only code that it has checked or installed.",
    "A person who is at several sites. At k sites, their influence is k times larger under "
    "secure or trusted, and the k sites' costs add up under local.",
    "Timing, memory use, and floating-point artefacts of the sums and the noise.",
    "A schema drafted from private data, and settings chosen by looking at private results.",
    "Other trainings on the same records, which have a cost of their own.",
    "Exact figures from --test and evaluate, and what the data's holder is told about their files.",
)


def releases_of(plan: Plan) -> list[Json]:
    """All that leaves the sites, in enough detail for anyone to recompute epsilon."""
    return [
        {
            "name": release.name,
            "count": count,
            "mechanism": release.mechanism,
            "sample_rate": release.sample_rate,
            "noise_multiplier": release.noise_multiplier,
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


def spent(report: Json) -> str:
    if report["epsilon"] is None:
        return "NOT PRIVATE: the noise was off."
    cost = f"epsilon {report['epsilon']:g}, delta {report['delta']:g} for each {unit(report)}"
    if not report["private"]:
        return f"NOT PRIVATE: a seed fixed the noise. Without it, this job costs {cost}."
    return f"Privacy spent: {cost}."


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
