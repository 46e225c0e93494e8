import pytest

from tests.models import write_llama


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`good` is a tiny model in two shards. `truncated` has lost the end of its weights."""
    folder = tmp_path_factory.mktemp("models")
    write_llama(folder / "good", shards=2)
    (shard,) = write_llama(folder / "truncated").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])
    return folder
