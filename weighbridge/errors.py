"""Keeps working the imports that were released under this module's name."""

from weighbridge.contract.errors import *  # noqa: F403
from weighbridge.contract.report import RejectedError as RejectedError
