"""A corpus that needs no download: the help topics and some library source of the Python that is running.

It is written to the cache as JSON Lines, and from there takes the same path as a user's text.
"""

import json
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from filelock import SoftFileLease

from hydratron.data.cache.storage import atomic_write, key_of, writing_in

END_OF_TEXT = "<|endoftext|>"
VOCAB_SIZE = 2048
_VERSION = 1
_SHARDS = 4
_LINES = 60  # of a document
_HELD_OUT = 40  # one document in so many
_MODULES = """
argparse ast base64 calendar cmd code codecs configparser contextlib copy csv dataclasses difflib doctest enum
fileinput fractions ftplib functools gettext gzip heapq imaplib inspect ipaddress mailbox optparse os pdb
pickle pprint random shutil smtplib socket statistics string subprocess tempfile textwrap threading traceback
"""


def _documents() -> list[str]:
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    paths = [library / f"{name}.py" for name in _MODULES.split()]
    texts = [*sorted(set(topics.values())), *(path.read_text("utf-8") for path in paths if path.exists())]
    documents = []
    for text in texts:
        lines = text.splitlines(keepends=True)
        documents += ["".join(lines[start : start + _LINES]) for start in range(0, len(lines), _LINES)]
    return documents


def _training_documents() -> list[str]:
    return [text for number, text in enumerate(_documents()) if number % _HELD_OUT]


def _once(root: Path, name: str, make: Callable[[], str]) -> Path:
    """A second write would change the file's stamp under another rank. A lease holds on all machines."""
    path = root / "demo" / key_of(_VERSION, sys.version) / name
    if not path.exists():
        with writing_in(path.parent), SoftFileLease(path.parent / ".lease"):
            if not path.exists():
                with atomic_write(path) as file:
                    file.write(make().encode())
    return path


def demo_files(root: Path) -> tuple[Path, Path]:
    """The folder of training shards, and the validation file."""

    def write(name: str, documents: Callable[[], list[str]], part: slice) -> Path:
        return _once(root, name, lambda: "".join(json.dumps({"text": t}) + "\n" for t in documents()[part]))

    for number in range(_SHARDS):
        shard = write(f"train/{number}.jsonl", _training_documents, slice(number, None, _SHARDS))
    return shard.parent, write("validation.jsonl", _documents, slice(0, None, _HELD_OUT))


def _train_tokenizer() -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_training_documents(), trainer)
    return tokenizer.to_str()


def demo_tokenizer_file(root: Path) -> Path:
    return _once(root, "tokenizer.json", _train_tokenizer)
