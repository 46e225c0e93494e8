"""Keeps working the imports that were released under this module's name."""

from weighbridge.checkpoint.encoding import *  # noqa: F403
