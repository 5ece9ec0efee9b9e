"""A reply's reasoning, which records hold in <think> tags or under a key, and each template spells anew."""

from typing import Any, NamedTuple

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
THINKING_ON = {"enable_thinking": True, "thinking": True}  # templates that need asking read one of these
_OPEN, _CLOSE = "<think>", "</think>"


def opens_thinking(prompt: str) -> str:
    """The tag with which a prompt opens the reasoning, and the white space after it; or nothing."""
    return prompt[prompt.rindex(_OPEN) :] if prompt.rstrip().endswith(_OPEN) else ""


class Reply(NamedTuple):
    """An assistant's message, with any reasoning apart from the answer."""

    message: dict[str, Any]  # with reasoning from a key under every such key
    reasoning: str
    answer: str
    tagged: bool  # the content holds the reasoning

    @classmethod
    def of(cls, message: dict[str, Any], prompt_opens: str) -> "Reply":
        """Replies that were sampled after a prompt that opens the reasoning have only its closing tag."""
        content = message["content"]
        keyed = [key for key in REASONING_KEYS if message.get(key)]
        for key in keyed:
            if not isinstance(message[key], str) or message[key] != message[keyed[0]]:
                raise ValueError(f"a reply's `{key}` must be text, and its only reasoning")
        opens = content.lstrip().startswith(_OPEN)
        before, closed, answer = content.partition(_CLOSE)
        if opens and prompt_opens and not closed:
            raise ValueError(f"a reply opens {_OPEN} and never closes it")
        if closed and (opens or (prompt_opens and not keyed)):
            reasoning = before.lstrip().removeprefix(_OPEN).strip()
            if keyed and message[keyed[0]].strip() != reasoning:
                raise ValueError(f"a reply has one reasoning in `{keyed[0]}` and another in its content")
            return cls(message, reasoning, answer.lstrip("\n"), tagged=True)
        reasoning = message[keyed[0]] if keyed else ""
        return cls(
            message | dict.fromkeys(REASONING_KEYS if keyed else (), reasoning), reasoning, content, False
        )

    @property
    def content(self) -> str:
        return self.message["content"]

    def apart(self) -> dict[str, Any]:
        return self.message | dict.fromkeys(REASONING_KEYS, self.reasoning) | {"content": self.answer}

    def inline(self) -> str:
        if self.tagged or not self.reasoning:
            return self.content
        return f"{_OPEN}\n{self.reasoning.strip()}\n{_CLOSE}\n\n{self.answer}"

    def after(self, opening: str) -> str:
        """What a model must write once its prompt has ended with `opening`."""
        if self.tagged:
            return self.content.lstrip().removeprefix(_OPEN).removeprefix(opening.removeprefix(_OPEN))
        gap = "\n" * opening.endswith("\n")
        return f"{self.reasoning.strip()}{gap}{_CLOSE}{gap * 2}{self.answer}"

    def is_whole_in(self, text: str) -> bool:
        """White space aside, which templates trim."""
        reasoning, answer, text = ("".join(each.split()) for each in (self.reasoning, self.answer, text))
        at = text.rfind(answer)
        return at >= 0 and reasoning in text[:at]
