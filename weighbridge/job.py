"""Keeps working the imports that were released under this module's name."""

from weighbridge.contract.job import *  # noqa: F403
