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

    def note(self, epsilon: float, *, is_pure_folder: bool, is_trusted: bool) -> str:
        """Return sentences on what has a delta of zero, and on what the coordinator saw.

        Args:
            epsilon: The run's own epsilon.
            is_pure_folder: Whether the sentences are for the folder `pure/` itself.
            is_trusted: Whether the coordinator added the noise, and so saw exact sums.
        """
        folder = "This folder" if is_pure_folder else "Only the folder pure/"
        rest = "the rest of the run's files" if is_pure_folder else "every other file of the run"
        seen = "The noisy totals" if is_trusted else "The noisy sums that the coordinator saw"
        text = (
            f"{folder} has epsilon {epsilon:g} with a delta of 0. It holds the job, the model's "
            f"{self.weights:,} rounded weights and the verdicts, and nothing else that depends on "
            f"records. With probability {self.mixing:.1g}, the weights and verdicts are replaced "
            f"by random ones. {seen}, and {rest}, are not pure: they have epsilon {epsilon:g} at "
            f"delta 1e{math.ceil(self.log10_delta)}, which ledgers charge as {MIN_DELTA:g}."
        )
        return text + " The trusted coordinator also saw the exact sums." * is_trusted
