"""What a record holds beside its messages is honoured or refused, unless it is mere metadata."""

import re
import reprlib
from collections.abc import Collection, Iterator
from typing import Any

from hydratron.data.chat.messages import NO_REPLY, messages_of
from hydratron.data.chat.reasoning import REASONING_KEYS
from hydratron.data.chat.template import Message, is_trained

_LISTS = ("messages", "conversations")
_SHAPES = (
    *((key,) for key in _LISTS),
    ("instruction", "output", "input", "history"),
    ("prompt", "completion"),
)
_SYNONYMS = {"system_prompt": "system", "system_message": "system"}
_KNOWN = {"system", "context", *_SYNONYMS, *(key for shape in _SHAPES for key in shape)}
# Other trainers' ways to say whether a message is learned, each with the value that means yes.
_SWITCHES = dict.fromkeys(
    ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True
)
_SWITCHES |= dict.fromkeys(("train", "training", "trainable", "learn"), True) | {"masked": False}
_VERDICTS = {"label", "kto_tag", "correct", "is_correct", "desirable"}
_BAD = {"false", "0", "0.0", "-1", "-1.0", "no", "bad", "negative", "rejected", "undesirable", "incorrect"}
_PAIR = re.compile(r"(.*_)?(chosen|rejected)(_.*)?", re.IGNORECASE)
# What a reply depends on, or consists of.
_CONTENT = {
    "context",
    "contexts",
    "document",
    "documents",
    "passage",
    "passages",
    "history",
    "input",
    "inputs",
}
_CONTENT |= {
    "system",
    *_SYNONYMS,
    *_LISTS,
    *REASONING_KEYS,
    "choices",
    "options",
    "audio",
    "audios",
    "video",
    "videos",
}
_METADATA = re.compile(
    r"(.*_)?(id|source|dataset|category|topic|title|license|url|author|meta|metadata|tags)"
)
_PROSE = re.compile(r"(\S+\s+){4}\S|[^\x00-\x7f]{12}")  # five words, or a script without spaces


def conversation_of(record: Any, field: str | None, ignored: Collection[str]) -> list[Message]:
    if isinstance(record, list) and field is None:
        record = {"messages": record}
    if not isinstance(record, dict):
        return messages_of(record, field)  # which refuses it
    record = {key: _cleaned(value, ignored) for key, value in _tidied(record, field, ignored).items()}
    if field is None and (pair := next(filter(_PAIR.fullmatch, record), None)):
        raise ValueError(
            f"`{pair}` marks a preference pair, and both its sides cannot be trained on. "
            f"Name the messages to train on with data.field, or {_leave_out(pair)}"
        )
    shape = (field,) if field else next((keys for keys in _SHAPES if set(keys[:2]) <= record.keys()), ())
    if "instruction" in shape and isinstance(context := record.get("context"), str):
        given = record.get("input", "")
        record["input"] = "\n\n".join(filter(None, [given, context])) if isinstance(given, str) else given
    messages = [_switched(message) for message in messages_of(record, field)]
    if not any(map(is_trained, messages)):
        raise ValueError(NO_REPLY)
    for key in sorted(record.keys() - {*shape, "system", *(_LISTS if field else ())}):
        _check_unread(key, record[key], messages, strict=len(shape) > 1 or (bool(field) and key == "prompt"))
    return messages


def _leave_out(key: str) -> str:
    return f"add data.ignore_keys=[{key}] to train without it"


def _tidied(record: dict[str, Any], field: str | None, ignored: Collection[str]) -> dict[str, Any]:
    """Without nulls and ignored keys, and with `Input` as `input`."""
    record = {key: value for key, value in record.items() if value is not None and key not in ignored}
    for key in list(record):
        if key != field and (name := key.strip().lower()) in _KNOWN:
            name = _SYNONYMS.get(name, name)
            if name != key and not record.get(name):
                record[name] = record.pop(key)
    return record


def _cleaned(value: Any, ignored: Collection[str]) -> Any:
    """A list of messages without their ignored keys. Parts are checked here, before they are joined."""
    if not isinstance(value, list):
        return value
    cleaned = [{k: v for k, v in m.items() if k not in ignored} if isinstance(m, dict) else m for m in value]
    for message in cleaned:
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            for key in _SWITCHES if isinstance(part, dict) else ():
                if part.get(key) is not None:
                    raise ValueError(f"a part of a message has `{key}`, but messages are trained on whole")
    return cleaned


def _switched(message: Message) -> Message:
    if message.get("train_detail"):
        raise ValueError("a message has `train_detail`, but messages are trained on whole")
    switches = {key: message[key] for key in _SWITCHES if key in message}
    for key, value in switches.items():
        if value not in (0, 1):
            raise ValueError(f"a message's `{key}` must be 0 or 1, not {reprlib.repr(value)}")
        if value == _SWITCHES[key] and message["role"] != "assistant":
            raise ValueError(
                f"`{key}: {value}` asks to train on a {message['role']} message, but only replies are "
                "trained on"
            )
    return message | {"weight": int(all(value == _SWITCHES[key] for key, value in switches.items()))}


def _check_unread(key: str, value: Any, messages: list[Message], strict: bool) -> None:
    """With `strict` any prose counts, as the record's keys are all there is to say what the prompt holds."""
    name = key.strip().lower()
    if name in _VERDICTS and str(value).lower() in _BAD:
        raise ValueError(
            f"`{key}: {value}` marks a reply that should not be imitated. Filter such records out, or if the "
            f"key means something else, {_leave_out(key)}"
        )
    if name in _SWITCHES and value != _SWITCHES[name]:
        raise ValueError(
            f"`{key}: {reprlib.repr(value)}` cannot be honoured for a whole record; {_leave_out(key)}"
        )
    if name not in _CONTENT and (not strict or _METADATA.fullmatch(name)):
        return
    held = "\n".join(str(each.get(part, "")) for each in messages for part in ("content", *REASONING_KEYS))
    reply = messages[-1]["content"].strip()
    for text in map(str.strip, _strings(value)):
        restates = name == "text" and reply in text  # the whole record once more, laid out as a prompt
        if text not in held and (name in _CONTENT or (_PROSE.search(text[:1000]) and not restates)):
            raise ValueError(
                f"`{key}` holds text that would be no part of the conversation ({reprlib.repr(text)}). "
                f"Move it into a message, or {_leave_out(key)}"
            )


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += [inner for key, inner in value.items() if key not in ("role", "from", "type")]
