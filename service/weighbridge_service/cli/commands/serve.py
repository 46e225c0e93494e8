import argparse
import ipaddress
import logging
import signal
from contextlib import suppress
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_service.api.server import Server, listen
from weighbridge_service.backend import open_backend
from weighbridge_service.cli.terminal import ExitStatus
from weighbridge_service.logs import log_to_stderr
from weighbridge_service.settings import DEFAULT_DATA_FOLDER, ServiceSettings

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="'' is every address of IPv4 and IPv6; default: %(default)s",
    )
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument(
        "--data-dir",
        type=Path,
        default=DEFAULT_DATA_FOLDER,
        help="holds the ledger and the results in embedded mode; default: %(default)s",
    )
    parser.add_argument(
        "--allow-anonymous",
        action="store_true",
        help="listen beyond loopback without WEIGHBRIDGE_API_TOKENS",
    )


def main(arguments: argparse.Namespace) -> int:
    settings = ServiceSettings.read(data_folder=arguments.data_dir)
    if not (settings.has_tokens or arguments.allow_anonymous or _is_loopback(arguments.host)):
        raise RequestError(
            ErrorCode.TOKENS_REQUIRED,
            f"on {arguments.host or 'every address'}, other machines could run and read jobs; set "
            "WEIGHBRIDGE_API_TOKENS, or pass --allow-anonymous if something else guards the port",
        )
    log_to_stderr()
    # uvicorn raises the signal again once it has drained. By default that would end the process
    # before the slots have handed their units back.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        listen(arguments.host, arguments.port) as listener,
        open_backend(settings) as backend,
    ):
        backend.store_probe.check()
        _log.info(
            "serving http://%s:%d in %s mode, with results in %s",
            _host_in_url(arguments.host),
            listener.getsockname()[1],
            "cluster" if settings.redis_url else "embedded",
            settings.result_store,
        )
        Server(backend).run([listener])
    return ExitStatus.SUCCEEDED


def _host_in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host or "*"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
