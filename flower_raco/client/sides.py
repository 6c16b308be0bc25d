"""Which of a site's people a release sums over: those who are set aside, or the rest.

Each person has a coin of their own, so the number set aside is never fixed, and one more person
changes nobody's chances. The coins follow people's places in the table, and one more person moves
all later places. So the guarantee needs the coins to be secret, and the same in every round.
"""

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_raco.data.records import Records
from flower_raco.privacy.plan import Plan, Release
from flower_raco.privacy.randomness import Randomness


def side_of(records: Records, plan: Plan, release: Release, training: str) -> Records:
    """Select the people whom a release may touch, each with all their rows.

    Args:
        records: The whole table that the release is on, with the secret that it was stored with.
        plan: The plan, which gives the chance of being set aside.
        release: The release, which says which side it is on.
        training: The run's id. Each run on one snapshot gets coins of its own.
    """
    if plan.set_aside is None or release.records != "training":
        return records
    if not records.secret:
        raise ValueError("the records have no secret from which to set people aside")
    derive = HKDF(SHA256(), 32, salt=None, info=b"flower-raco set aside 1" + training.encode())
    is_aside = Randomness(derive.derive(records.secret)).chance(records.headcount, plan.set_aside)
    return records.of_people(is_aside == release.set_aside)
