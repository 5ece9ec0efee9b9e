"""A chat template, and where the assistant's replies lie in the text that it makes.

A template may trim a message, add a system prompt, or rewrite a turn once another follows, so neither
searching for a reply nor rendering it turn by turn finds it reliably. Instead the conversation is rendered a
second time with a marker at the end of each message. A reply reaches from the first role header after the
marker before it to the end-of-turn token after its own. A made-up conversation shows how those two look.
"""

# ruff: noqa: RUF071  (the common prefixes are of text, not of paths)
import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Self

from hydratron.errors import UserError

Message = dict[str, Any]  # a role, a content, and `weight: 0` on a reply that is not trained on

TEMPLATE_FIX = "Name one with data.chat_template: a Jinja file, or the hub id or folder of a tokenizer."

# Unicode sets these characters aside for a program's own use, so no text has them.
_START, _END = "\ufdd0", "\ufdd1"
_MARKER = re.compile(f"([{_START}{_END}])(\\d+)\ufdd2")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


@dataclass(frozen=True)
class Template:
    source: str
    variables: dict[str, Any]  # the tokenizer's named tokens
    headers: tuple[str, ...] = ()  # what asks for a reply; none if the template has no generation prompt
    closings: tuple[str, ...] = ()  # from a reply's last character through its end-of-turn token
    stop_tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        name = tokenizer.name_or_path or "in use"
        if not tokenizer.chat_template:
            raise UserError(
                f"The tokenizer {name} has no chat template, as is usual for a base model. {TEMPLATE_FIX}"
            )
        try:
            return cls(tokenizer.get_chat_template(), tokenizer.special_tokens_map)._examined(tokenizer)
        except ValueError as error:
            raise UserError(
                f"The chat template for the tokenizer {name} cannot be used: {error}. {TEMPLATE_FIX}"
            ) from None

    def _examined(self, tokenizer: Any) -> Self:
        words = ["Question1", "Answer1", "Question2", "Answer2"]
        turns = [
            {"role": role, "content": word}
            for role, word in zip(["user", "assistant"] * 2, words, strict=True)
        ]
        if len(around := re.split("|".join(words), self.render(turns))) != len(words) + 1:
            raise ValueError("it does not write each message once")
        opening, early_lead, early_tail, last_lead, last_tail = around

        asking, silent = (self.render(turns[:3], ask).rpartition(words[2])[2] for ask in (True, False))
        shared = len(commonprefix([asking, silent]))
        headers = {commonprefix([asking, lead])[shared:] for lead in (early_lead, last_lead)}

        added = tokenizer.added_tokens_decoder.items()
        # Some tokenizers hold runs of white space as added tokens.
        ids = {token.content: id for id, token in added if token.special or token.content.startswith("<|")}
        special = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)")
        if not (last := special.search(last_tail)):
            raise ValueError(
                f"a reply is followed by {last_tail!r}, which holds none of the tokenizer's special tokens, "
                "so the model could not learn to stop. End each reply with one, such as {{ eos_token }}"
            )
        ends = [last]
        # Earlier replies may end with another token. One that opens the user's turn is a header, though.
        if (early := special.search(early_tail)) and early[0] not in opening:
            ends.append(early)
        return replace(
            self,
            headers=() if "" in headers else tuple(sorted(headers, key=len, reverse=True)),
            closings=tuple(end.string[: end.end()].lstrip() for end in ends),
            stop_tokens=(ids[last[0]],),
        )

    def render(self, messages: list[Message], ask: bool = False) -> str:
        """What `apply_chat_template` does before it tokenizes."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered: Any = render_jinja_template(
                [messages], chat_template=self.source, add_generation_prompt=ask, **self.variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template fails with {str(error)!r}") from None
        return rendered[0][0]

    def replies(self, messages: list[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The conversation's text, and the characters of each reply that is trained on."""
        text = self.render(messages)
        marked = self.render([self._marked(message, number) for number, message in enumerate(messages)])
        spans, removed, previous = [], 0, (_END, 0)
        for marker in _MARKER.finditer(marked):
            at = marker.start() - removed
            removed += len(marker[0])
            if marker[1] == _END and is_trained(messages[int(marker[2])]):
                spans.append((self._start(text, *previous, at), self._stop(text, at)))
            previous = marker[1], at
        if _MARKER.sub("", marked) != text or len(spans) != sum(map(is_trained, messages)):
            raise ValueError("the chat template rewrites a message so that its replies cannot be located")
        return text, spans

    def _marked(self, message: Message, number: int) -> Message:
        """Markers go inside the white space at either end, so that a template trims as it otherwise would."""
        content, reply = message["content"], message["role"] == "assistant"
        if not content.strip() and not reply:
            return message
        first, last = len(content) - len(content.lstrip()), len(content.rstrip()) or len(content)
        start = f"{_START}{number}\ufdd2" if reply and not self.headers else ""
        marked = f"{content[:first]}{start}{content[first:last]}{_END}{number}\ufdd2{content[last:]}"
        return message | {"content": marked}

    def _start(self, text: str, marker: str, low: int, high: int) -> int:
        if marker == _START:
            return low
        if self.headers and (
            found := re.compile("|".join(map(re.escape, self.headers))).search(text, low, high)
        ):
            return found.end()
        raise ValueError("the chat template gives a reply no role header, so its start cannot be located")

    def _stop(self, text: str, end: int) -> int:
        closing = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.closings))})").match(text, end)
        return closing.end() if closing else end
