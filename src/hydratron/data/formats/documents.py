"""Token ids from the user's own reader, which yields one document at a time."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from hydratron.data.formats import Chunk, Format, Job
from hydratron.errors import UserError


def read(file: IO[bytes], job: Job) -> Iterator[Chunk]:
    assert job.reader is not None
    for number, document in job.reader.records(file):
        if (ids := np.asarray(document)).size == 0:
            continue
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < 1 << 32:
            raise UserError(
                f"{job.shard.label}, document {number}: {job.reader.plugin.target} must yield a list or "
                "a flat array of token ids, none of them negative."
            )
        yield Chunk(ids.astype(np.uint32), starts=[0], numbers=[number])


FORMAT = Format(read, {}, shape="stream", documents=True)
