"""What the fault run expects of one destination, into which a stranger may put files."""

import hashlib
import secrets
from contextlib import suppress

from weighbridge.contract.errors import StorageError
from weighbridge.contract.file_names import MANIFEST_NAME, REPORT_NAME
from weighbridge.storage.files import PRIVATE_FOLDER
from weighbridge.storage.locations import open_folder

DATED_NAMES = {MANIFEST_NAME, REPORT_NAME}


def hashes_in(location):
    folder = open_folder(location)
    return {
        entry.name: hashlib.sha256(folder.open(entry).read_all()).hexdigest()
        for entry in folder.list().files
    }


class WatchedDestination:
    def __init__(self, location, undisturbed):
        """`undisturbed` has the hashes of the same job's files, from a run without faults."""
        self.location, self._folder = location, open_folder(location)
        self._expected = {n: h for n, h in undisturbed.items() if n not in DATED_NAMES}
        self.strangers = {}

    def add_strangers_file(self, random):
        """Writes a file under a free name, which is often one that the job is about to use."""
        name = random.choice(["notes.txt", "notes.txt", *DATED_NAMES, *self._expected])
        content = secrets.token_bytes(20)
        with suppress(StorageError):  # A job that ends may remove the folder of the draft.
            if self._folder.create(name, content):
                self.strangers[name] = content

    def check_strangers_files(self):
        for name, content in self.strangers.items():
            file = self._folder.file(name)
            assert file and file.read_all() == content, f"changed: {self.location}/{name}"

    def take_strangers_files_away(self):
        for name in self.strangers:
            self._folder.delete(name)
        self.strangers.clear()

    def holds(self, name):
        return name not in self.strangers and self._folder.file(name) is not None

    def check_unloadable_or_whole(self):
        with suppress(StorageError):  # A failed job may be clearing it.
            if self.holds("config.json"):
                assert self._expected.items() <= self._own_hashes().items(), self.location
            elif self.holds("model.pt"):
                whole = self._expected["model.pt"]
                assert self._own_hashes().get("model.pt", whole) == whole, self.location

    def check_published(self, job):
        listed = {file["name"]: file["sha256"] for file in job["output"]["files"]}
        assert self._own_hashes() == listed, job
        assert {n: h for n, h in listed.items() if n not in DATED_NAMES} == self._expected, job
        assert set(self._folder.list().folders) <= {PRIVATE_FOLDER}, job
        self.check_strangers_files()

    def has_private_files(self):
        return bool(self._folder.list(PRIVATE_FOLDER).files)

    def _own_hashes(self):
        return {n: h for n, h in hashes_in(self.location).items() if n not in self.strangers}
