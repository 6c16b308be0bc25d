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
    SIMULATION = "it is a real site, and the app is one for simulations"
    NOT_INVITED = "the job does not name it"
    NOT_APPROVED = "its operator has not approved this plan, or the approval is used up"
    MALFORMED = "the message was malformed, too large, or from another version of flower-raco"
    DATA = "its data does not fit the job; its operator can run `flower-raco site check`"
    TOO_LARGE = "the job is larger than its site file's [limits] allow"
    FULL = "it already keeps as many training runs as its site file's [limits] allow"
    MODEL = "its own app or site file does not name the job's model, with the same frozen weights"
    NETWORK = "it does not serve a network whose operations depend on a record's values"
    ENCODER = "it has not approved the job's encoder, lacks its exact files, or finds it unsafe"
    BUDGET = "the plan does not fit its lifetime budget"
    NOISE = "the plan has less noise than its epsilon needs"
    DELTA = "the plan's delta is too large"
    TRUST = "it does not allow this trust mode"
    COLLUDERS = "the plan allows for fewer colluders than it requires"
    PERSON = "the job's `person` column is not the one that its site file requires"
    ROSTER = "the roster has a key that it has not pinned, or too many sites that do not serve"
    LEDGER = "its ledger cannot be used"
    NOT_ENROLLED = "it has not enrolled in this training run"
    CHANGED = "it enrolled in this training run with another plan"
    SNAPSHOT = "it no longer has the records with which this training began"
    SPENT = "it has already released this round for another request"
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
