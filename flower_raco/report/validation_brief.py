"""The summary at the top of a validation's report, where it differs from a training run's."""

from flower_raco.core.base.errors import listing
from flower_raco.report.brief import Brief


class ValidationBrief(Brief):
    """The sentences that summarise a validation."""

    measured_records = "these records"

    @property
    def model(self) -> str:
        """Which model was measured, and what it predicts."""
        validated, schema = self.report.validated, self.job.data
        assert validated
        predicts = f"predicts {schema.label} ({listing(map(str, schema.classes), 6)})"
        if validated.run:
            columns = listing(validated.columns, 6)
            return f"The model of {validated.title}. It {predicts} from {columns}."
        return f"An external model that {predicts}, given as {validated.title}."

    @property
    def data(self) -> str:
        """Sentences on the records and the sites, and on what was assumed and left out."""
        validated = self.report.validated
        assert validated
        lacking = ["a label"] * validated.labelled + ["the model's output"] * (not validated.run)
        sentences = [super().data, "The model is taken not to have been fitted on these records."]
        if lacking:
            sentences.append(
                f"Rows without {' or '.join(lacking)} are left out, however many they are, and "
                "no figure here covers them."
            )
        if not validated.labelled:
            sentences.append(
                "No labels were read, so nothing here shows whether the model is right."
            )
        return " ".join(sentences)

    @property
    def drift(self) -> str:
        """Sentences on whether the records have changed since the training, or "" if unmeasured."""
        drift = self.report.drift
        if not drift:
            return ""
        if not drift.shares:
            return "The training's report has no shares that can be compared with these."
        if not drift.shifted:
            return "No share was found to have moved since the training."
        kinds = dict.fromkeys(f"{each.of}s" for each in drift.shares if each.shifted)
        return f"Since the training, there has been a shift in the shares of: {listing(kinds)}."
