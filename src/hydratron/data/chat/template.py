"""Turns a conversation into what a model sees at inference, and what it must then write.

That is, for each reply: the template's prompt for it, the whole reply, and the token that ends a turn. Where
one text holds several replies in just that way, they share it. But a template may drop earlier reasoning or
move the system prompt once a turn follows, and then a reply gets a text of its own.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from hydratron.data.chat.reasoning import THINKING_ON, Reply, opens_thinking
from hydratron.errors import UserError

Message = dict[str, Any]  # a role, a content, and `weight: 0` on a reply that is not trained on

TEMPLATE_FIX = "Name one with data.chat_template: a Jinja file, or the hub id or folder of a tokenizer."
MAX_PROMPTS = 1 << 28  # characters in the prompts for all replies of one conversation

_WORDS = ["Question1", "Answer1", "Question2", "Answer2"]
_EXAMPLE = [
    {"role": role, "content": word} for role, word in zip(["user", "assistant"] * 2, _WORDS, strict=True)
]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def common_prefix(a: str, b: str) -> str:
    differences = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return a[: next(differences, len(b))]


class Rendered(NamedTuple):
    """One text to train on."""

    text: str
    replies: list[tuple[int, int]]  # the characters that are trained on


class _Turn(NamedTuple):
    prompt: str
    spellings: list[str]  # of the reply; the first is how it ends a conversation
    thinks: bool  # the template was asked for its thinking mode


@dataclass(frozen=True)
class BaseTemplate:
    """A chat template, and the tokens that end a turn in it."""

    source: str
    variables: dict[str, Any]  # the tokenizer's named tokens
    stop_tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        name = tokenizer.name_or_path or "in use"
        if not tokenizer.chat_template:
            raise UserError(
                f"The tokenizer {name} has no chat template, as is usual for a base model. {TEMPLATE_FIX}"
            )
        added = tokenizer.added_tokens_decoder.items()
        # Some tokenizers hold runs of white space as added tokens.
        ids = {token.content: id for id, token in added if token.special or token.content.startswith("<|")}
        special = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)")
        try:
            return cls(tokenizer.get_chat_template(), tokenizer.special_tokens_map)._examined(special, ids)
        except ValueError as error:
            raise UserError(
                f"The chat template for the tokenizer {name} cannot be used: {error}. {TEMPLATE_FIX}"
            ) from None

    def render(self, messages: list[Message], ask: bool = False, thinks: bool = False) -> str:
        """What `apply_chat_template` does before it tokenizes."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = self.variables | (THINKING_ON if thinks else {})
        try:
            rendered: Any = render_jinja_template(
                [messages], chat_template=self.source, add_generation_prompt=ask, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template fails with {str(error)!r}") from None
        return rendered[0][0]

    def _examined(self, special: re.Pattern[str], ids: dict[str, int]) -> Self:
        """Learn from a made-up conversation how replies begin and end."""
        raise NotImplementedError

    def _around_example(self) -> list[str]:
        """What the template writes before, between and after two questions and their answers."""
        if len(around := re.split("|".join(_WORDS), self.render(_EXAMPLE))) != len(_WORDS) + 1:
            raise ValueError("it does not write each message once")
        return around

    def _after_question(self, ask: bool, thinks: bool = False) -> str:
        return self.render(_EXAMPLE[:3], ask, thinks).rpartition(_WORDS[2])[2]


@dataclass(frozen=True)
class Template(BaseTemplate):
    """Renders each reply after the prompt that it has at inference."""

    closings: tuple[str, ...] = ()  # from a reply's last character through its end-of-turn token
    written_ending: str = ""  # what the template writes after the last reply
    ending: str = (
        ""  # the same, with the token that ends the reply if the template leaves that to the next turn
    )
    header: tuple[str, str] = ("", "")  # without a generation prompt: what to take off a prompt, and to add
    thinks_on_request: bool = False  # its usual prompt rules reasoning out

    def _examined(self, special: re.Pattern[str], ids: dict[str, int]) -> Self:
        _, _, early_tail, last_lead, last_tail = self._around_example()
        early = special.search(early_tail)
        early_closing = early_tail[: early.end()] if early and not early_tail[: early.start()].strip() else ""
        ending = last_tail if last_tail.strip() else early_closing  # GLM's is the next role's tag
        if not (tokens := list(special.finditer(ending))):
            raise ValueError(
                f"a reply is followed by {last_tail!r}, which holds none of the tokenizer's special tokens, "
                "so the model could not learn to stop. End each reply with one, such as {{ eos_token }}"
            )
        # What follows only the last reply ends the conversation, not the turn.
        last = tokens[-1] if early_tail.startswith(ending.rstrip()) else tokens[0]
        closings = {ending[: last.end()].lstrip(), early_closing.lstrip()} - {""}

        asking = self._after_question(ask=True)
        shared = len(common_prefix(asking, last_lead))
        has_no_prompt = asking == self._after_question(ask=False) and last_lead[shared:].strip()
        return replace(
            self,
            stop_tokens=(ids[last[0]],),
            closings=tuple(sorted(closings, key=lambda closing: (-len(closing), closing))),
            written_ending=last_tail,
            ending=ending,
            header=(asking[shared:], last_lead[shared:]) if has_no_prompt else ("", ""),
            thinks_on_request=asking != self._after_question(ask=True, thinks=True),
        )

    def texts(self, messages: list[Message]) -> list[Rendered]:
        """Each reply that is trained on is in exactly one of them."""
        trained = [number for number, message in enumerate(messages) if is_trained(message)]
        if len(trained) * sum(len(message["content"]) for message in messages) > 2 * MAX_PROMPTS:
            raise ValueError(f"its {len(trained):,} replies and their prompts are too long; split it")
        left = {number: self._turn(messages, number) for number in trained}
        found, text = [], self.render(messages, thinks=left[trained[-1]].thinks)
        while left:
            last = left[number := max(left)]
            self._check_nothing_is_dropped(messages[:number], last.thinks)
            if not self._locate(last, text):
                text = last.prompt + last.spellings[0] + self.ending
            spans = {number: span for number, turn in left.items() if (span := self._locate(turn, text))}
            found.append(Rendered(text, list(spans.values())))
            left = {number: turn for number, turn in left.items() if number not in spans}
        return found[::-1]

    def _prompt(self, messages: list[Message], thinks: bool) -> str:
        return self.render(messages, ask=True, thinks=thinks).removesuffix(self.header[0]) + self.header[1]

    @cached_property
    def _example_prompts(self) -> dict[bool, str]:
        return {thinks: self._prompt(_EXAMPLE[:1], thinks) for thinks in {False, self.thinks_on_request}}

    def _turn(self, messages: list[Message], number: int) -> _Turn:
        reply = Reply.of(messages[number], opens_thinking(self._example_prompts[self.thinks_on_request]))
        thinks = bool(reply.reasoning) and self.thinks_on_request
        opened = opens_thinking(self._example_prompts[thinks])
        spellings = [self._spelled(reply, thinks, opened)]
        if not reply.reasoning and not opened:  # an earlier reply may go without the empty block for it
            spellings += [reply.content, reply.content.strip()]
        if number:
            return _Turn(self._prompt(messages[:number], thinks), spellings, thinks)
        # A template needs a message to render, so the prompt for an opening reply is cut from a made-up one.
        before = self.render(_EXAMPLE[1:2], thinks=thinks).partition(_WORDS[1])[0]
        lead = (self._written(_EXAMPLE[1], thinks) or "").partition(_WORDS[1])[0]
        return _Turn(before.removesuffix(lead), spellings, thinks)

    def _written(self, message: Message, thinks: bool) -> str | None:
        """What the template writes for a last reply, if that follows its own prompt."""
        prompt, text = self._example_prompts[thinks], self.render([_EXAMPLE[0], message], thinks=thinks)
        if text.startswith(prompt) and text.endswith(self.written_ending, len(prompt)):
            return text[len(prompt) :].removesuffix(self.written_ending)
        return None

    def _spelled(self, reply: Reply, thinks: bool, opened: str) -> str:
        """In the template's own way where that loses nothing, else as the record has it."""
        written = self._written(reply.apart() if opened else reply.message, thinks)
        if written is not None and reply.is_whole_in(written):
            return written
        if written is not None and not reply._replace(reasoning="").is_whole_in(written):
            raise ValueError("the chat template rewrites a reply so that it cannot be located")
        if opened:
            return reply.after(opened)
        return (self._written(_EXAMPLE[1], thinks) or _WORDS[1]).replace(_WORDS[1], reply.inline())

    def _locate(self, turn: _Turn, text: str) -> tuple[int, int] | None:
        if text.startswith(turn.prompt):
            for spelling in turn.spellings:
                end = len(turn.prompt) + len(spelling)
                if text.startswith(spelling, len(turn.prompt)) and (
                    closing := self._closing.match(text, end)
                ):
                    return len(turn.prompt), closing.end()
        return None

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.closings))})")

    def _check_nothing_is_dropped(self, history: list[Message], thinks: bool) -> None:
        # Unicode sets these characters aside for a program's own use, so no text has them.
        marks = {n: f"\ufdd0{n}\ufdd1" for n, message in enumerate(history) if message["content"].strip()}
        marked = [each | {"content": each["content"] + marks.get(n, "")} for n, each in enumerate(history)]
        kept = set(re.findall("\ufdd0\\d+\ufdd1", self._prompt(marked, thinks))) if marks else set()
        for number, mark in marks.items():
            if mark not in kept:
                role = history[number]["role"]
                raise ValueError(f"the chat template leaves out or cuts message {number + 1} ({role})")
