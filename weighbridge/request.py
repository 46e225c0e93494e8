"""Keeps working the imports that were released under this module's name."""

from weighbridge.contract.options import FROM_NEWER_VERSION as FROM_NEWER_VERSION
from weighbridge.contract.request import *  # noqa: F403
from weighbridge.contract.targets import *  # noqa: F403
