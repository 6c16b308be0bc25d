"""The reasons for which a site refuses a request.

Only a fixed code leaves the site. The details could depend on its records, so they stay in its log.
"""

from enum import Enum

from flower_raco.core.base.errors import UserError


class Code(Enum):
    """A site's reasons to refuse.

    The site sends the name. The value is the sentence that the coordinator shows for that name, in
    which "it" is the site.
    """

    NO_SITE_FILE = "it has no usable site file"
    SIMULATION = "it is a real site, but this Flower app was made for simulations"
    NOT_INVITED = "the job does not name it among the sites that take part"
    NOT_APPROVED = "its operator has not approved this plan, or the approval is used up"
    MALFORMED = "the message was malformed, too large, or from another version of flower-raco"
    DATA = "its data does not fit the job; its operator can run `flower-raco site check`"
    TOO_LARGE = "the job is larger than its site file's [limits] allow"
    FULL = "it already keeps as many training runs as its site file's [limits] allow"
    MODEL = "its app or site file does not name the job's model, or its frozen weights differ"
    NETWORK = "it does not serve a network that runs different operations on different records"
    ENCODER = "it has not approved the job's encoder, lacks its exact files, or finds it unsafe"
    BUDGET = "the plan does not fit its lifetime budget for privacy (epsilon and delta)"
    NOISE = "the plan has less noise than its epsilon needs, so it costs more than it claims"
    DELTA = "the plan's delta is too large"
    TRUST = "it does not allow this trust mode (the job's choice of who adds the noise)"
    COLLUDERS = "the plan guards against fewer colluding sites than its operator requires"
    PERSON = "the job's `person` column is not the one that its site file requires"
    ROSTER = "the roster has a key not in its [peers], or too few sites run `site serve`"
    LEDGER = "its ledger cannot be used, so it cannot record the privacy budget that it spends"
    NOT_ENROLLED = "it has not enrolled in this training run"
    CHANGED = "it enrolled in this training run with another plan"
    SNAPSHOT = "it no longer has the records with which this training began"
    SPENT = "it has already released this round for another request, and answers each only once"
    UNPLANNED = "the requested round is not the next one in the plan"
    FAULT = "it failed; the details are in its own log"


class Refusal(UserError):
    """An error whose `code` may leave the site, and whose message is only for the site's own log.

    Args:
        code: The reason that the coordinator is told.
        detail: The message. By default it is the code's sentence.
    """

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(detail or code.value)
        self.code = code
