"""Keeps working the imports that were released under this module's name."""

from weighbridge.contract.document import Document as Document
from weighbridge.contract.findings import *  # noqa: F403
from weighbridge.contract.report import *  # noqa: F403
