"""Corpora as one resumable stream of batches, with NumPy alone.

    listing    config -> shards (files)
    formats/   shard -> chunks of tokens
    cache/     runs the formats in worker processes, and keeps each result as an entry
    source     entries -> rows, with `hold_out` choosing those for validation; chat/ does so for conversations
    stream/    the sources' rows, shuffled and blended -> this rank's batches, and the position among them
    corpus     ties these together

The public names load on first use, because each worker process imports this package and needs none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydratron.data.corpus import Corpus as Corpus
    from hydratron.data.listing import needs_tokenizer as needs_tokenizer
    from hydratron.data.stream.batch import DIGEST_MODULUS as DIGEST_MODULUS
    from hydratron.data.stream.batch import IGNORE as IGNORE
    from hydratron.data.stream.batch import Batch as Batch
    from hydratron.data.stream.blend import Stream as Stream
    from hydratron.data.tokenizer import load_tokenizer as load_tokenizer
    from hydratron.data.tools import Sample as Sample
    from hydratron.data.tools import describe as describe
    from hydratron.data.tools import prepare as prepare

_MODULES = {
    "DIGEST_MODULUS": "stream.batch",
    "IGNORE": "stream.batch",
    "Batch": "stream.batch",
    "Corpus": "corpus",
    "needs_tokenizer": "listing",
    "Stream": "stream.blend",
    "load_tokenizer": "tokenizer",
    "Sample": "tools",
    "describe": "tools",
    "prepare": "tools",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
