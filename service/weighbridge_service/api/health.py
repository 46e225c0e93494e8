"""These routes answer the probes of an orchestrator or a load balancer."""

from typing import Literal

from fastapi import APIRouter

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError, WeighbridgeError
from weighbridge_service.api.inputs import TheBackend
from weighbridge_service.api.problems import problem_responses

router = APIRouter(tags=["health"])


class Health(Document):
    status: Literal["ok"] = "ok"
    """Always `ok`. A fault is answered with a problem."""


@router.get("/healthz")
async def check_alive() -> Health:
    """The process answers."""
    return Health()


@router.get("/readyz", responses=problem_responses(503))
def check_ready(backend: TheBackend) -> Health:
    """The ledger takes writes, and the result store does not refuse them."""
    try:
        backend.probe()
    except WeighbridgeError as error:
        raise TransientError(ErrorCode.NOT_READY, error.message) from error
    return Health()
