"""Reads the report that a job left in its workspace."""

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.file_names import REPORT_NAME
from weighbridge.contract.report import Report
from weighbridge.storage.files import File
from weighbridge.storage.locations import open_folder


def report_file(workspace: str) -> File:
    file = open_folder(workspace).file(REPORT_NAME)
    if file is None:
        raise StorageError(ErrorCode.FILE_GONE, "the report has been removed from the store")
    return file


def read_report(file: File) -> Report:
    return Report.model_validate_json(file.read_all())
