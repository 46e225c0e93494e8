"""The files of the layout `sglang`: their names, what their headers say, and the guard."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from weighbridge.checkpoint.json_files import fixed_json
from weighbridge.formats.containers.safetensors.writer import Group, fill_shards, safetensors_file
from weighbridge.formats.layouts.amx.members import Spelling
from weighbridge.formats.layouts.amx.unpacking import file_metadata
from weighbridge.writing.blueprint import SmallFiles
from weighbridge.writing.engine import WeightFile

# The `sharded_state` loader never opens an index. The usual loaders of SGLang and transformers
# do, and stop at a file that is not there; its name is all that they tell the user.
_GUARD = {
    "metadata": {"note": "This index exists to stop loaders that would misread packed weights."},
    "weight_map": {"guard": "AMX-PACKED.launch-SGLang-with--load-format=sharded_state.safetensors"},
}
GUARD_FILES: SmallFiles = {"model.safetensors.index.json": fixed_json(_GUARD)}


class RankRecord(BaseModel, frozen=True):
    """In the header of each file. Only `rank` and `part` differ between them."""

    layout: Literal["sglang"] = "sglang"
    sglang: str
    tp: int = Field(ge=1)
    dtype: str = Field(pattern="^b?float16$")
    is_fp8: bool
    spelling: Spelling
    parts: int = Field(default=1, ge=1)
    rank: int = 0
    part: int = 0

    def at(self, rank: int, part: int) -> "RankRecord":
        return self.model_copy(update={"rank": rank, "part": part})

    @property
    def file_name(self) -> str:
        return f"model-rank-{self.rank}-part-{self.part}.safetensors"


def rank_files(
    record: RankRecord, ranks: Sequence[Sequence[Group]], max_shard_size: int | None
) -> list[WeightFile]:
    files = []
    for rank, groups in enumerate(ranks):
        shards = fill_shards(groups, max_shard_size)
        for part, shard in enumerate(shards):
            own = record.at(rank, part).model_copy(update={"parts": len(shards)})
            files.append(safetensors_file(own.file_name, shard, file_metadata(own.model_dump())))
    return files


RANK_FILE = re.compile(r"model-rank-\d+-part-\d+\.safetensors")
