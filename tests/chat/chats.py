"""Tokenizers, templates and conversations for the chat tests."""

import json
import string

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hydratron.data import IGNORE
from hydratron.data.chat.template import Template
from hydratron.data.formats import Job
from hydratron.data.formats.chat import read
from hydratron.data.shard import Shard
from hydratron.data.tokenizer import export_tokenizer

# With `letter_tokenizer`, a message takes three tokens more than its content has characters.
SHORT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{{ ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def letter_tokenizer(template=SHORT_TEMPLATE):
    """One token for each character. It pads with its end-of-turn token, which also has the padding's id."""
    special = ["<end>", "<text>", "<system>", "<user>", "<assistant>"]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate([*special, *string.printable])}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<text>", pad_token="<end>", chat_template=template
    )


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def random_chats(count, longest, seed=0, turns=(2, 2, 4)):
    random = np.random.default_rng(seed)

    def text():
        return "".join(random.choice(list(string.ascii_letters), random.integers(1, longest + 1)))

    return [chat(*(text() for _ in range(random.choice(turns)))) for _ in range(count)]


def write_chats(path, chats):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def by_hand(tokenizer, messages):
    """A conversation's ids and shifted labels under SHORT_TEMPLATE."""
    ids, labels = [], []
    for message in messages:
        own = tokenizer.convert_tokens_to_ids([f"<{message['role']}>", *message["content"], "<end>", " "])
        ids += own
        labels += [IGNORE, *own[1:-1], IGNORE] if message["role"] == "assistant" else [IGNORE] * len(own)
    return tuple(ids), (*labels[1:], IGNORE)


def documents(batches):
    """The ids and labels between the restarts of the positions. Padding has only zeros and no labels."""
    found = []
    for batch in batches:
        for tokens, labels, positions in zip(batch.tokens, batch.labels, batch.positions, strict=True):
            cuts = np.flatnonzero(positions == 0)[1:]
            for ids, targets, places in zip(
                *(np.split(a, cuts) for a in (tokens, labels, positions)), strict=True
            ):
                assert places.tolist() == list(range(len(ids)))
                if ids.any() or (targets != IGNORE).any():
                    found.append((tuple(ids.tolist()), tuple(targets.tolist())))
    return found


def read_chats(path, tokenizer, field=None, ignore_keys=()):
    """Runs the reader in this process. Returns each conversation's ids and the text of its replies."""
    exported = export_tokenizer(tokenizer, path.parent, Template.of(tokenizer))
    job, found = (
        Job(Shard(str(path), path.name, 0, "", "chat"), path.parent, field, exported.path, ignore_keys),
        [],
    )
    with path.open("rb") as file:
        for chunk in read(file, job):
            spans = np.reshape(chunk.replies, (-1, 2))
            for start, stop in zip(chunk.starts, [*chunk.starts[1:], len(chunk.tokens)], strict=True):
                replies = [tokenizer.decode(chunk.tokens[a:b]) for a, b in spans if start <= a < stop]
                found.append((chunk.tokens[start:stop].tolist(), replies))
    return found
