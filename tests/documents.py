"""Rows that pack several documents, and what transformers computes for each document alone."""

import json
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from tests.support import VOCAB, Corpus

END = 9  # other ids are higher, and so clear of the special ones of any config
# Long enough to cross a delta net's chunk. The first row is one document, and the last ends in padding.
LENGTHS = [[72], [20, 1, 2, 49], [5, 67], [31, 12]], [[9, 40, 23]]


def write_documents(folder, lengths=LENGTHS):
    """`train` and `validation` hold the documents. Only the last row of each may fall short."""
    random, parts, width = np.random.default_rng(0), [], sum(lengths[0][0])
    for name, rows in zip(("train", "val"), lengths, strict=True):
        rows = [[[*random.integers(END + 1, VOCAB, n - 1).tolist(), END] for n in row] for row in rows]
        joined = [[token for document in row for token in document] for row in rows]
        (folder / f"{name}.pkl").write_bytes(pickle.dumps([row + [0] * (width - len(row)) for row in joined]))
        parts.append([document for row in rows for document in row])
    (folder / "meta.json").write_text(json.dumps(["train.pkl", "val.pkl"]))
    words = Tokenizer(WordLevel({f"w{id}": id for id in range(VOCAB)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{END}").save_pretrained(folder / "tokenizer")
    data = f"data=falcon data.path={folder}/meta.json data.tokenizer={folder}/tokenizer"
    return Corpus(
        [*data.split(), "data.isolate_documents=true", f"trainer.global_batch={len(lengths[0])}"], *parts
    )


def documents_loss(model, documents):
    """From the logits, as some models' own losses shift the labels differently."""
    total = 0
    for ids in (torch.tensor([document]) for document in documents if len(document) > 1):
        logits = model(input_ids=ids, use_cache=False).logits
        total += F.cross_entropy(logits[0, :-1].float(), ids[0, 1:], reduction="sum")
    return total / sum(len(document) - 1 for document in documents)
