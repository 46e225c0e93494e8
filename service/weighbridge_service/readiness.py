"""Tells whether the result store takes writes, without letting a slow store hold up the probe."""

import logging
import threading

from weighbridge.contract.errors import TransientError, WeighbridgeError
from weighbridge.storage.locations import open_folder

_log = logging.getLogger(__name__)


class ResultStoreProbe:
    def __init__(self, location: str, wait_seconds: float = 2) -> None:
        self._wait_seconds = wait_seconds
        self._location = location
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._refusal: WeighbridgeError | None = None

    def check(self) -> None:
        """Raises the store's last refusal. An outage is no refusal, as jobs wait it out."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._probe, daemon=True)
                self._thread.start()
            thread = self._thread
        thread.join(self._wait_seconds)
        if refusal := self._refusal:
            raise refusal

    def _probe(self) -> None:
        try:
            open_folder(self._location).probe()
            self._refusal = None
        except TransientError as error:
            _log.warning("the store does not answer: %s", error)
        except WeighbridgeError as error:
            self._refusal = error
