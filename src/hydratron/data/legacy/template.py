"""Where the replies lie in the text that a chat template makes of a whole conversation.

A template may trim a message, add a system prompt, or rewrite a turn once another follows, so neither
searching for a reply nor rendering it turn by turn finds it reliably. Instead the conversation is rendered a
second time with a marker at the end of each message. A reply reaches from the first role header after the
marker before it to the end-of-turn token after its own. A made-up conversation shows how those two look.
"""

import re
from dataclasses import dataclass, replace
from typing import Self

from hydratron.data.chat.template import BaseTemplate, Message, Rendered, common_prefix, is_trained

# Unicode sets these characters aside for a program's own use, so no text has them.
_START, _END = "\ufdd0", "\ufdd1"
_MARKER = re.compile(f"([{_START}{_END}])(\\d+)\ufdd2")


@dataclass(frozen=True)
class LegacyTemplate(BaseTemplate):
    """Renders a conversation whole, as release 0.1 did."""

    headers: tuple[str, ...] = ()  # what asks for a reply; none if the template has no generation prompt
    closings: tuple[str, ...] = ()  # from a reply's last character through its end-of-turn token

    def _examined(self, special: re.Pattern[str], ids: dict[str, int]) -> Self:
        opening, early_lead, early_tail, last_lead, last_tail = self._around_example()
        asking, silent = self._after_question(ask=True), self._after_question(ask=False)
        shared = len(common_prefix(asking, silent))
        headers = {common_prefix(asking, lead)[shared:] for lead in (early_lead, last_lead)}
        if not (last := special.search(last_tail)):
            raise ValueError("it ends a reply with no special token")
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

    def texts(self, messages: list[Message]) -> list[Rendered]:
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
        return [Rendered(text, spans)]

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
