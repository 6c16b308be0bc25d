"""Where public data comes from: the folder that `FLOWER_RACO_DATA` names, or else its publisher."""

import os
from pathlib import Path

import pooch
import requests

PUBLISHERS = {
    "uci": "https://archive.ics.uci.edu/",
    "census": "https://www2.census.gov/programs-surveys/acs/data/pums/",
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "fashion_mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "banking77": "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/",
    "kaggle": "https://www.kaggle.com/api/v1/datasets/download/",
}


class Unavailable(RuntimeError):
    """The message says what to put where."""


def at_hand(name: str) -> Path | None:
    folder = os.environ.get("FLOWER_RACO_DATA")
    return Path(folder, name) if folder and Path(folder, name).exists() else None


def cache() -> Path:
    return Path(os.environ.get("FLOWER_RACO_CACHE") or pooch.os_cache("flower-raco"))


def fetch(name: str, publisher: str, address: str) -> Path:
    """The file `name` if it is at hand, or else the publisher's, which is downloaded once."""
    if local := at_hand(name):
        return local
    url, folder = PUBLISHERS[publisher] + address, cache() / Path(name).parent
    try:
        return Path(pooch.retrieve(url, None, Path(name).name, folder))
    except requests.RequestException as error:
        raise Unavailable(
            f"cannot download {url} ({type(error).__name__}); "
            f"put {name} in the folder that FLOWER_RACO_DATA names"
        ) from None
