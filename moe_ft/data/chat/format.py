"""The model's chat template, and the tokens with which it frames a turn."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from os.path import commonprefix

from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from moe_ft.data.conversation import Json
from moe_ft.errors import UserError, first_line

Message = dict[str, Json]
MARK = "moeftmark"  # plain letters survive whatever escaping a template applies
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_LOOKS_LIKE_A_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_REASONING_TAGS = (("<|channel>thought\n", "\n<channel|>"), ("<think>\n", "\n</think>\n\n"))


class TemplateRefusal(UserError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Change the row, or pass a template that takes it with --chat_template FILE.")


def any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest of `tokens` that matches."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def with_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: str | None = None) -> None:
        """`date` (YYYY-MM-DD) is what templates that print today's date will see."""
        self.tokenizer = tokenizer
        try:
            self.today = datetime.datetime.fromisoformat(date or datetime.date.today().isoformat())
        except ValueError as error:
            raise UserError(f"--template_date is written like 2026-01-31, not {date}.") from error
        self._templates: dict[bool, str] = {}

    def source(self, has_tools: bool = False) -> str:
        if has_tools not in self._templates:
            template = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
            self._templates[has_tools] = _TODAY.sub(lambda call: repr(self.today.strftime(call[2])), template)
        return self._templates[has_tools]

    def mentions(self, word: str) -> bool:
        return word in self._words

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source(False) + " " + self.source(True)))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Json]] | None = None,
        prompt: bool = False,
        **options: Json,
    ) -> str:
        """With `prompt`, the text ends with the generation prompt."""
        given = list(map(with_parts, messages)) if self._needs_parts else messages
        return self._apply(given, tools, prompt, options)

    def _apply(self, messages: Sequence[Message], tools: Json, prompt: bool, options: Mapping[str, Json]) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=self.source(bool(tools)),
                **options,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            reason = first_line(error).rstrip(".")
            raise TemplateRefusal(f"the model's chat template refuses this conversation ({reason})") from error
        assert isinstance(text, str)
        return text

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates print nothing for content that is a string."""
        request: Message = {"role": "user", "content": MARK}

        def shows(message: Message) -> bool:
            try:
                return MARK in self._apply([message], None, True, {})
            except TemplateRefusal:
                return False

        return not shows(request) and shows(with_parts(request))

    @cached_property
    def own_tokens(self) -> list[str]:
        """The added tokens that the template can write."""
        named = {self.tokenizer.bos_token, self.tokenizer.eos_token}
        written = self.source(False) + self.source(True) + "".join(self._closings) + "".join(self.frame)
        added = (token for token in self.tokenizer.get_added_vocab() if token.strip())
        return [token for token in added if token in named or token in written]

    @cached_property
    def tag(self) -> re.Pattern[str]:
        """Matches a piece of the template's own markup, which is never cut in two."""
        return re.compile(f"{any_of(self.own_tokens)}|{_LOOKS_LIKE_A_TAG}")

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What the template puts before a first request, such as a system prompt, and between it and the answer."""
        return self.render([{"role": "user", "content": MARK}], None, True).partition(MARK)[::2]

    @cached_property
    def _closings(self) -> tuple[str, str]:
        """What follows an answer that ends the conversation, and what lies between an answer and the next request."""
        exchange = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": MARK}]
        last = self.render(exchange).rpartition(MARK)[2]
        between = self.render([*exchange, {"role": "user", "content": MARK}]).split(MARK)
        return last, between[1] if len(between) == 3 else ""

    def last_request(self, prompt: str) -> str | None:
        """The user's last turn in a rendered prompt, or None if the template marks turns too weakly to tell."""
        before, after = self.frame
        opener = commonprefix([before[::-1], self._closings[1][::-1]])[::-1]
        closer = tag[0] if (tag := self.tag.search(after)) else after
        if not (opener.strip() and closer.strip() and opener in prompt):
            return None
        return prompt.rpartition(opener)[2].partition(closer)[0].strip()

    @cached_property
    def closes_answers(self) -> bool:
        """False where an answer simply ends at the next speaker's token, as in GLM."""
        return self.tag.search(self._closings[0]) is not None

    @cached_property
    def _stop(self) -> re.Match[str] | None:
        last, between = self._closings
        if not self.closes_answers:
            return next((tag for tag in self.tag.finditer(between) if tag[0] in self.own_tokens), None)
        tags = list(self.tag.finditer(last))
        if last == self.frame[1]:  # the template writes a generation prompt even when none is asked for
            return tags[0]
        # A tag that only the last answer gets, after one that every answer gets, closes the document instead.
        in_every_answer = [tag for tag in tags if between.startswith(last[: tag.end()])]
        return (in_every_answer or tags)[-1]

    @property
    def terminator(self) -> str | None:
        """The token that stops generation after an answer."""
        return self._stop[0] if self._stop else self.tokenizer.eos_token

    @cached_property
    def surplus(self) -> str:
        """What the template writes after the last answer's terminator."""
        return self._closings[0][self._stop.end() :] if self._stop and self.closes_answers else ""

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The added tokens that open or close a turn."""
        framing = self.frame[1] + "".join(self._closings) + (self.tokenizer.eos_token or "")
        reasoning = "".join(self.reasoning_tags)
        return {token for token in self.own_tokens if token in framing and token not in reasoning}

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """What goes around reasoning where the template has no field for it."""
        return next((tags for tags in _REASONING_TAGS if tags[1].strip() in self.source()), _REASONING_TAGS[-1])

    def stop_tokens(self, generation_config: GenerationConfig) -> set[int]:
        configured = generation_config.eos_token_id
        stops = {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        if self.tokenizer.chat_template:
            stops.add(self.tokenizer.get_added_vocab().get(self.terminator))
        return {token for token in stops if token is not None}
