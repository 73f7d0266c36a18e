"""Renders a conversation with the model's own template, and finds the assistant's part of the text."""

import datetime
import os.path
import re
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from moe_ft.data.records import Conversation
from moe_ft.errors import UserError, first_line

Span = tuple[int, int]
_MARK = "moeftmark"  # plain letters survive whatever escaping a template applies
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": _MARK}]


class ChatFormat:
    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        """`date` (YYYY-MM-DD) is what templates that print today's date will see."""
        self.tokenizer = tokenizer
        try:
            self.today = datetime.datetime.fromisoformat(date or datetime.date.today().isoformat())
        except ValueError as error:
            raise UserError(f"--template_date is written like 2026-01-31, not {date}.") from error
        self._templates: dict[bool, str] = {}

    def _template(self, has_tools: bool) -> str:
        if has_tools not in self._templates:
            template = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
            self._templates[has_tools] = _TODAY.sub(lambda call: repr(self.today.strftime(call[2])), template)
        return self._templates[has_tools]

    def render(self, messages: list[dict[str, Any]], tools: Any = None, prompt: bool = False, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=self._template(bool(tools)),
                **options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template refuses this conversation: {first_line(error)}") from error

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        tokens = sorted((token for token in self.tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "$^")

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What the template puts before a first request, such as a system prompt, and between it and the answer."""
        return self.render([{"role": "user", "content": _MARK}], None, True).partition(_MARK)[::2]

    @cached_property
    def terminator(self) -> str | None:
        """The token that closes the assistant's last turn, if the template has one."""
        closers = self._added_token.findall(self.render(_PROBE).rpartition(_MARK)[2])
        return closers[-1] if closers else None

    @cached_property
    def _terminators(self) -> set[str]:
        """Also the token that closes an earlier turn, which some templates spell differently."""
        earlier = self._added_token.search(self.render(_PROBE + _PROBE[:1]).rpartition(_MARK)[2])
        return {token for token in (self.terminator, earlier and earlier[0]) if token}

    def stop_tokens(self, generation_config: Any) -> set[int]:
        configured = generation_config.eos_token_id
        stops = {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        if self.tokenizer.chat_template and self.terminator:
            stops.add(self.tokenizer.convert_tokens_to_ids(self.terminator))
        return {token for token in stops if token is not None}

    def answers(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The template's text for the whole conversation, and each answer's characters with its terminator."""
        messages, tools = conversation.messages, conversation.tools
        text = self.render(messages, tools)
        spans, start = [], None
        for index, message in enumerate([*messages, {"role": None}]):
            if message["role"] == "assistant" and index >= max(conversation.first_answer, 1):
                start = index if start is None else start
            elif start is not None:
                spans.append(self._span(text, messages, tools, start, index))
                start = None
        if self.terminator is None and spans and spans[-1][1] == len(text.rstrip()) and self.tokenizer.eos_token:
            text = text.rstrip() + self.tokenizer.eos_token  # or the model would never learn to stop
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _span(self, text: str, messages: list[dict[str, Any]], tools: Any, start: int, stop: int) -> Span:
        before = self.render(messages[:start], tools, prompt=True)
        through = text if stop == len(messages) else self.render(messages[:stop], tools)
        if text.startswith(before) and text.startswith(through) and len(through) > len(before):
            return len(before), len(through.rstrip())
        # The template rewrites earlier turns as the conversation grows (it drops thinking, or moves the system
        # prompt). Marks in the neighbouring turns show where this answer lies in the final text.
        marked = [dict(message) for message in messages]
        content = marked[start - 1]["content"]
        marked[start - 1]["content"] = content.rstrip() + _MARK + content[len(content.rstrip()) :]
        head, found, _ = self.render(marked, tools).partition(_MARK)
        if not found or not text.startswith(head):
            raise UserError("cannot tell where the answer lies in the text that the model's chat template makes.")
        rest = text[len(head) :]
        if stop < len(messages):
            marked = [dict(message) for message in messages]
            marked[stop]["content"] = _MARK + marked[stop]["content"]
            rest = rest[: len(os.path.commonprefix([self.render(marked, tools), text])) - len(head)]
            marked[start - 1]["content"] = content.rstrip() + _MARK + content[len(content.rstrip()) :]
        header = self.render(marked[:start], tools, prompt=True).partition(_MARK)[2]
        begin = len(os.path.commonprefix([header, rest]))
        tokens = list(self._added_token.finditer(rest))
        begin = next((token.start() for token in tokens if token.start() < begin < token.end()), begin)
        if stop == len(messages):
            return len(head) + begin, len(text.rstrip())
        own_closers = self._added_token.findall(through)[-1:]
        closers = [
            token for token in tokens if token.start() >= begin and token[0] in {*self._terminators, *own_closers}
        ]
        return len(head) + begin, len(head) + (closers[-1].end() if closers else len(rest))
