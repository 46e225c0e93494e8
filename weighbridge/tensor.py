"""Keeps working the imports that were released under this module's name."""

from weighbridge.checkpoint.tensor import *  # noqa: F403
