"""The shapes that a conversation comes in, each turned into OpenAI's messages. Bad ones raise ValueError."""

import reprlib
from typing import Any

from hydratron.data.chat.template import Message, is_trained

NO_REPLY = "there is no assistant reply to train on"
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
# Leaving one of these out would train on another conversation than the record describes.
_UNSUPPORTED = (
    "tools",
    "functions",
    "tool_calls",
    "function_call",
    "image",
    "images",
    "chat_template_kwargs",
)


def messages_of(record: Any, field: str | None) -> list[Message]:
    if isinstance(record, list) and field is None:
        record = {"messages": record}
    record = _object(record, "a conversation")
    messages = _turns(record, field)
    if (
        record.get("system")
        and (system := _message({"role": "system", "content": record["system"]})) not in messages
    ):
        messages.insert(0, system)
    if not any(map(is_trained, messages)):
        raise ValueError(NO_REPLY)
    return messages


def _turns(record: dict[str, Any], field: str | None) -> list[Message]:
    for key in [field] if field else ["messages", "conversations"]:
        if key in record:
            return _messages(record[key], key)
    if field is None and {"instruction", "output"} <= record.keys():
        history = record.get("history", [])
        if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
            raise ValueError(f"`history` must be a list of [question, answer], not {reprlib.repr(history)}")
        parts = (_text(record.get(key, ""), key) for key in ("instruction", "input"))
        pairs = [*history, ["\n\n".join(filter(None, parts)), _text(record["output"], "output")]]
        return [
            _message({"role": role, "content": content})
            for pair in pairs
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    if field is None and {"prompt", "completion"} <= record.keys():
        prompt = [message | {"weight": 0} for message in _side(record, "prompt", "user")]
        return prompt + _side(record, "completion", "assistant")
    wanted = (
        f"`{field}`"
        if field
        else "`messages`, `conversations`, `instruction` with `output`, or `prompt` with `completion`"
    )
    raise ValueError(
        f"expected {wanted}, but the record has {reprlib.repr(list(record))} "
        "(data.field names the key of a list of messages)"
    )


def _side(record: dict[str, Any], key: str, role: str) -> list[Message]:
    value = record[key]
    return (
        _messages(value, key) if isinstance(value, list) else [{"role": role, "content": _text(value, key)}]
    )


def _messages(value: Any, key: str) -> list[Message]:
    if not isinstance(value, list):
        raise ValueError(f"`{key}` must be a list of messages, not {reprlib.repr(value)}")
    return [_message(each) for each in value]


def _message(value: Any) -> Message:
    message = _object(value, "a message")
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    if role in _TOOL_ROLES:
        raise ValueError(f"tool use is not supported, and a message has the role {role!r}")
    if str(role).lower() not in _ROLES:
        raise ValueError(f"a message has the role {reprlib.repr(role)}, which is none of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's `weight` must be 0 or 1, not {reprlib.repr(message['weight'])}")
    if isinstance(content, list):
        content = "".join(map(_part, content))
    return message | {"role": _ROLES[role.lower()], "content": _text(content, "content")}


def _part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type") != "text":
        raise ValueError(f"only content parts of the type 'text' are supported, not {reprlib.repr(part)}")
    return _text(part.get("text"), "text")


def _object(value: Any, what: str) -> dict[str, Any]:
    """A copy without nulls, which Parquet puts wherever another record has a key that this one lacks."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object, not {reprlib.repr(value)}")
    for key in _UNSUPPORTED:
        if value.get(key) and value[key] != "[]":
            raise ValueError(f"{what} has `{key}`, which is not supported")
    return {key: each for key, each in value.items() if each is not None}


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{key}` must be text, not {reprlib.repr(value)}")
    return value
