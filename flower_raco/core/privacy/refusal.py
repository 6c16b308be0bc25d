"""Why a site says no. Only a fixed code leaves it; the details stay in its own log."""

from enum import Enum

from flower_raco.core.base.errors import UserError


class Code(Enum):
    """The reasons to decline. Each value is the sentence that the coordinator is shown."""

    NO_SITE_FILE = "it has no usable site file"
    SIMULATION = "it is a real site, and the app is one for simulations"
    NOT_INVITED = "the job does not name it"
    NOT_APPROVED = "its operator has not approved this plan, or the approval is used up"
    MALFORMED = "the message was malformed, too large, or from another version of flower-raco"
    DATA = "its data does not fit the job; its operator can run `flower-raco site check`"
    TOO_LARGE = "the job is larger than its site file's [limits] allow"
    FULL = "it keeps as many trainings as its site file's [limits] allow"
    MODEL = "its own app or site file does not name the job's model, with the same frozen weights"
    NETWORK = "it does not serve a network whose operations depend on a record's values"
    ENCODER = "it has not approved the job's encoder, lacks its very files, or finds it unsafe"
    BUDGET = "the plan does not fit its lifetime budget"
    NOISE = "the plan has less noise than its epsilon needs"
    DELTA = "the plan's delta is too large"
    TRUST = "it does not allow this trust mode"
    COLLUDERS = "the plan allows for fewer colluders than it requires"
    PERSON = "the job's `person` is not the one that it protects"
    ROSTER = "the roster has a key that it has not pinned, or too many sites that do not serve"
    LEDGER = "its ledger cannot be used"
    NOT_ENROLLED = "it has not enrolled in this training"
    CHANGED = "it enrolled in this training with another plan"
    SNAPSHOT = "it no longer has the records with which this training began"
    SPENT = "it has already released this round for another request"
    UNPLANNED = "the round is not the plan's next"
    FAULT = "it failed; the details are in its own log"


class Refusal(UserError):
    """An error whose `code` may leave the site, and whose detail is for its own log."""

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(detail or code.value)
        self.code = code
