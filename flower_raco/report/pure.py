"""What the reports of a job with `delta = 0` say: what is pure, and what is not."""

import math
from typing import Self

from pydantic import FiniteFloat

from flower_raco.assessment.results import ReportModel
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.plan import MIN_DELTA
from flower_raco.job.purity import MIXING_BITS, Purity


class PureTerms(ReportModel):
    """How a run's folder `pure/` comes to have a delta of zero."""

    weights: int
    """The number of rounded weights and biases."""
    log10_outputs: FiniteFloat
    """The base-10 logarithm of the number of possible models and verdicts."""
    mixing: FiniteFloat
    """The probability with which those are replaced by a uniformly random choice."""
    log10_delta: FiniteFloat
    """The base-10 logarithm of the delta of the sums that the sites released."""
    noise_factor: FiniteFloat
    """How many times as much noise those sums have as they would at a delta of 1e-5."""

    @classmethod
    def of(cls, purity: Purity) -> Self:
        """Return the terms in the report's form.

        Args:
            purity: The job's terms.
        """
        usual = accounting.gaussian_allowance(purity.epsilon, accounting.USUAL_DELTA)
        return cls(
            weights=purity.weights + purity.biases,
            log10_outputs=purity.log_outputs / math.log(10),
            mixing=2.0**-MIXING_BITS,
            log10_delta=purity.log_delta / math.log(10),
            noise_factor=math.sqrt(usual / purity.mu_squared),
        )

    def note(self, own: float, pure: str, *, is_pure_folder: bool, has_start: bool) -> str:
        """Return sentences on what has a delta of zero, and on what the coordinator saw.

        Args:
            own: The run's own epsilon.
            pure: The epsilon of the folder `pure/` in words, which includes that of any start.
            is_pure_folder: Whether the sentences are for the folder `pure/` itself.
            has_start: Whether the run started from an earlier run's pure model.
        """
        folder = "This folder" if is_pure_folder else "Only the folder pure/"
        rest = "the rest of the run's files" if is_pure_folder else "every other file of the run"
        start = ", besides the pure model that the run started from" * has_start
        return (
            f"{folder} has {pure} with a delta of 0. It holds the job, the model's "
            f"{self.weights:,} rounded weights and the verdicts, and nothing else that depends on "
            f"records{start}. With probability {self.mixing:.1g}, the weights and verdicts are "
            "replaced by random ones. The noisy totals that the coordinator saw, its requests to "
            f"the sites, and {rest} are not pure: they cost epsilon {own:g} at delta "
            f"1e{math.ceil(self.log10_delta)}, which ledgers charge at delta {MIN_DELTA:g}."
        )
