"""Small corpora whose every token is different, so that a row says where it came from."""

import json
import pickle

import numpy as np

from hydratron.data import IGNORE
from hydratron.data.formats import Job, format_of, formats
from hydratron.data.shard import Shard, local_stamp, open_shard
from hydratron.data.tokenizer import export_tokenizer


def numbered_rows(shard, rows, length=4):
    return (1000 * (shard + 1) + np.arange(rows * length)).reshape(rows, length).tolist()


def write_shards(folder, shards):
    """Writes a Falcon corpus whose last shard is for validation. Returns its meta JSON."""
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(shards):
        (folder / f"{number:02}.pkl").write_bytes(pickle.dumps(rows))
    (folder / "meta.json").write_text(json.dumps([f"{number:02}.pkl" for number in range(len(shards))]))
    return folder / "meta.json"


def write_falcon(folder, sizes):
    return write_shards(folder, [numbered_rows(number, rows) for number, rows in enumerate(sizes)])


def write_jsonl(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return path


def take(stream, batches):
    return [row for _ in range(batches) for row in next(stream).tokens.tolist()]


def unpadded(batches):
    """The rows that have a target, without their padding."""
    rows = [pair for batch in batches for pair in zip(batch.tokens, batch.labels, strict=True)]
    return [tokens[: n + 1].tolist() for tokens, labels in rows if (n := (labels != IGNORE).sum())]


def flat(rows):
    return [token for row in rows for token in row]


def packed(tokenizer, texts):
    """What transformers itself makes of the documents."""
    return flat(
        [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id] for text in texts
    )


def read_tokens(kind, path, tokenizer=None, field=None):
    """Runs a format's reader in this process, which is much quicker than starting a worker."""
    stat = path.stat()
    shard = Shard(str(path), str(path), stat.st_size, local_stamp(stat), format_of(kind, path.name))
    exported = tokenizer and export_tokenizer(tokenizer, path.parent).path
    with open_shard(shard, path.parent) as file:
        chunks = formats()[shard.format].read(file, Job(shard, path.parent, field, exported))
        return flat(chunk.tokens.tolist() for chunk in chunks)
