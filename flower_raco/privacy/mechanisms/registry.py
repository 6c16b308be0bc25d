"""Every mechanism that a plan can name."""

from flower_raco.privacy.mechanisms.base import Mechanism
from flower_raco.privacy.mechanisms.gaussian import Gaussian
from flower_raco.privacy.mechanisms.laplace import Laplace
from flower_raco.privacy.mechanisms.wishart import Wishart

GAUSSIAN, LAPLACE, WISHART = Gaussian(), Laplace(), Wishart()

MECHANISMS: dict[str, Mechanism] = {each.name: each for each in (GAUSSIAN, LAPLACE, WISHART)}
