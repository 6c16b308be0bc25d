"""The files that hold a job and a model, and the digests by which a report names them."""

import hashlib

from flower_raco.arrays import Arrays, pack
from flower_raco.job.job import Job
from flower_raco.report.model import Digests
from flower_raco.settings import FORMAT_VERSION


def model_file(state: Arrays) -> bytes:
    return pack(state, {"format_version": str(FORMAT_VERSION)})


def digests_of(job: Job, state: Arrays) -> Digests:
    files = {"job": job.to_toml().encode(), "model": model_file(state)}
    return Digests(**{name: hashlib.sha256(file).hexdigest() for name, file in files.items()})
