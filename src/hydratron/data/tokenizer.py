"""Loading a transformers tokenizer, and handing it to the workers."""

import json
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from hydratron.config.redaction import redact
from hydratron.data.cache.storage import atomic_write, cache_root, key_of
from hydratron.data.chat.template import TEMPLATE_FIX, BaseTemplate
from hydratron.data.demo import END_OF_TEXT, demo_tokenizer_file
from hydratron.errors import UserError

GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # transformers 4 knows only the first


def load_tokenizer(name: str, cache_dir: str | None = None) -> Any:
    """`name` is a hub id, a folder, or "demo" for a small byte-level BPE trained on the demo corpus."""
    from transformers import PreTrainedTokenizerFast

    if name == "demo":
        path = demo_tokenizer_file(cache_root(cache_dir))
        return PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token=END_OF_TEXT)
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    settings = folder / "tokenizer_config.json"
    fix = 'Set data.tokenizer to a hub id, a folder written by save_pretrained, or "demo".'
    try:
        # AutoTokenizer may put the rules of the model's family in place of those in tokenizer.json.
        declared = settings.exists() and json.loads(settings.read_bytes()).get("tokenizer_class")
        loader: Any = PreTrainedTokenizerFast if declared in GENERIC_CLASSES else AutoTokenizer
        tokenizer = loader.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)
    except Exception as error:  # transformers, the hub client and tokenizers each have their own
        raise UserError(redact(f"The tokenizer {name} cannot be loaded. {fix} The cause: {error}")) from None
    # For a model's folder without tokenizer files, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} holds no tokenizer files. {fix}")
    return tokenizer


def load_chat_template(name: str) -> Any:
    """`name` is a Jinja file, or the hub id or folder of a tokenizer."""
    path = Path(name).expanduser()
    try:
        if path.is_file() or path.suffix in (".jinja", ".jinja2", ".j2"):
            template = path.read_text("utf-8-sig")
        else:
            from transformers import AutoTokenizer

            template = AutoTokenizer.from_pretrained(
                path if path.is_dir() else name, trust_remote_code=False
            ).chat_template
    except Exception as error:  # as in `load_tokenizer`
        raise UserError(
            redact(f"The chat template {name} cannot be loaded. {TEMPLATE_FIX} The cause: {error}")
        ) from None
    if not template:
        raise UserError(f"{name} holds no chat template. {TEMPLATE_FIX}")
    return template


def separator_id(tokenizer: Any, name: str | None) -> int | None:
    """The token after each document: the one that is named, else end-of-text."""
    if name is None:
        return getattr(tokenizer, "eos_token_id", None)
    if tokenizer is None:
        raise UserError("data.separator names a token, so it needs data.tokenizer.")
    if name not in (vocabulary := tokenizer.get_vocab()):
        special = [token.content for token in tokenizer.added_tokens_decoder.values()][:12]
        raise UserError(f"data.separator={name} is no token of the tokenizer. It has {', '.join(special)}.")
    return vocabulary[name]


def text_prefix(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text at inference, such as Llama's beginning-of-text token."""
    plain, whole = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    return next((whole[:at] for at in range(len(whole)) if whole[at : at + len(plain)] == plain), [])


class Exported(NamedTuple):
    """A tokenizer as the workers find it in the cache."""

    path: Path  # named after all that decides the tokens, so that cache entries are never stale
    vocabulary: str  # a digest for the stream's state, which unlike that name survives a library upgrade
    prefix: list[int]  # before each document
    separator: int | None  # after it


def export_tokenizer(
    tokenizer: Any,
    root: Path,
    template: BaseTemplate | None = None,
    separator: str | None = None,
    with_prefix: bool = True,
) -> Exported:
    """Write the tokenizer to the cache, for `encoder.load_encoder`."""
    last = separator_id(tokenizer, None if template else separator)
    if template is None and last is None:
        raise UserError(
            f"The tokenizer {tokenizer.name_or_path} has no end-of-text token to put between documents. "
            "Name a token with data.separator, or choose another tokenizer with data.tokenizer."
        )
    prefix = text_prefix(tokenizer) if with_prefix and not template else []
    vocabulary = tokenizer.get_vocab()
    digest = key_of(vocabulary, last)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if template and (backend is None or getattr(tokenizer, "sanitize_control_tokens", False)):
        raise UserError(
            f"The tokenizer {tokenizer.name_or_path} cannot say where in a text its tokens lie. "
            "For data=chat, set data.tokenizer to one with a tokenizer.json and no sanitize_control_tokens."
        )
    settings = {
        "template": template and asdict(template),
        "backend": backend is not None,
        "prefix": prefix,
        "separator": last,
        "top": max(vocabulary.values()),
        "split_special_tokens": bool(getattr(tokenizer, "split_special_tokens", False)),
    }
    if backend is not None:
        # Truncation and padding are left over from the tokenizer's last call, and would corrupt documents.
        unused = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
        rules: Any = json.loads(backend.to_str()) | unused
        body = json.dumps(rules).encode()
    else:
        body = pickle.dumps(tokenizer)
        # Its pickle differs from process to process, so the name comes from what it was built of.
        options = {name: repr(value) for name, value in tokenizer.init_kwargs.items()}
        paths = [Path(str(tokenizer.init_kwargs.get(name))) for name in tokenizer.vocab_files_names]
        contents = [key_of(path.read_bytes().hex()) for path in paths if path.is_file()]
        rules = [type(tokenizer).__name__, digest, options, contents]
    path = root / "tokenizers" / key_of(settings, rules)
    if not path.exists():
        with atomic_write(path) as file:
            file.write(json.dumps(settings).encode() + b"\n" + body)
    return Exported(path, digest[:16], prefix, None if template else last)
