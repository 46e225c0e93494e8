"""Keeps working the imports that were released under this module's name."""

from weighbridge.contract.request import *  # noqa: F403
from weighbridge.contract.targets import *  # noqa: F403
