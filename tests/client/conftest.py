from tests.service.conftest import client, folder, held, passed, rejected, url  # noqa: F401
