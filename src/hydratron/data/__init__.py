"""Corpora as one resumable stream of batches, with NumPy alone.

    listing    config -> shards (files)
    formats/   shard -> chunks of tokens; `worker` runs them and `cache` keeps the result as an `entry`
    window     a few entries -> rows
    packing    all entries of conversations -> rows; `template` found their replies
    hold_out   a corpus without validation files -> the parts of its shards that are not trained on
    cursor     one source's endless order of rows, and the position in it; `changes` guards a resume
    stream     the sources' rows, blended -> this rank's `batch`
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
