"""Renders each answer of a conversation after the very prompt that it would get in service."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from moe_ft.data.chat.format import MARK, ChatFormat, Message, TemplateRefusal
from moe_ft.data.conversation import Json

SPLICED_REASONING = "moe_ft_reasoning"  # a message's key for reasoning that the template would strip
SHORT_CONVERSATION = 12  # messages; up to here, rendering every prompt whole is the quickest way


@dataclass(frozen=True)
class Exchange:
    """An answer and its prompt. The prompt is the first `kept` characters of the prompt before, then `added`."""

    kept: int
    added: str
    answer: str


def prompts_of(exchanges: Sequence[Exchange]) -> Iterator[str]:
    prompt = ""
    for exchange in exchanges:
        prompt = prompt[: exchange.kept] + exchange.added
        yield prompt


def common_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))


@dataclass(frozen=True)
class Script:
    """A conversation in the form that one template takes."""

    chat: ChatFormat
    messages: list[Message]
    answers: list[int]  # the messages that carry loss
    options: Mapping[str, Json]  # tools, documents and the template's own variables

    def exchanges(self) -> list[Exchange]:
        if len(self.messages) > SHORT_CONVERSATION:
            try:
                exchanges, last_prompt = self._exchanges(abridge=True)
                # A template that numbers its turns, say, cannot be followed from a few of them.
                if last_prompt == self._prompt(self.messages[: self.answers[-1]]):
                    return exchanges
            except TemplateRefusal:
                pass  # if the whole conversation is refused too, that is reported below
        return self._exchanges(abridge=False)[0]

    def _prompt(self, messages: list[Message]) -> str:
        return self.chat.render(messages, prompt=True, **self.options)

    def _text(self, messages: list[Message]) -> str:
        return self.chat.render(messages, **self.options)

    def _exchanges(self, abridge: bool) -> tuple[list[Exchange], str]:
        """Abridging makes time linear in turns: how the prompt changes is read off the latest turns alone."""
        exchanges, prompt, previous = list[Exchange](), "", None
        for index in self.answers:
            context, before = self.messages[:index], prompt
            if abridge and previous is not None:
                recent = self._recent(previous, index)
                context, before = recent + self.messages[previous:index], self._prompt(recent)
            after = self._prompt(context)
            shared = common_length(before, after)
            if not prompt.endswith(before[shared:]):  # the change reaches further back than the latest turns
                context, before = self.messages[:index], prompt
                after = self._prompt(context)
                shared = common_length(before, after)
            kept = len(prompt) - len(before) + shared
            exchanges.append(Exchange(kept, after[shared:], self._answer(context, after, self.messages[index])))
            prompt, previous = prompt[:kept] + after[shared:], index
        return exchanges, prompt

    def _recent(self, stop: int, until: int) -> list[Message]:
        """The messages before `stop` whose text may change as those up to `until` are added."""
        messages = self.messages

        def latest(role: str) -> int:
            return next((index for index in reversed(range(stop)) if messages[index]["role"] == role), 0)

        request, step = latest("user"), latest("assistant")
        system = [messages[0]] if request and messages[0]["role"] in ("system", "developer") else []
        # A new request can rewrite the whole round before it, as when its reasoning is dropped.
        if step <= request or any(message["role"] == "user" for message in messages[stop:until]):
            return system + messages[request:stop]
        return system + [messages[request]] + messages[step:stop]

    def _answer(self, context: list[Message], prompt: str, message: Message) -> str:
        opener, closer = self.chat.reasoning_tags
        spliced = message.get(SPLICED_REASONING, "")
        if (spliced or message.get("reasoning_content")) and prompt.rstrip().endswith(closer.strip()):
            raise TemplateRefusal("the row has reasoning, but its prompt switches the model's reasoning off")
        text = self._text([*context, message])
        answer = text[len(prompt) :] if text.startswith(prompt) else self._after_header(context, prompt, message)
        if prompt.rstrip().endswith(opener.strip()):  # the prompt has opened the reasoning, so the answer closes it
            answer = answer.removeprefix(closer.strip() + opener).removeprefix(opener)
            answer = spliced + (answer if closer.strip() in answer else closer + answer)
        elif spliced:
            answer = opener + spliced + closer + answer
        return self._stopped(answer, context, message)

    def _after_header(self, context: list[Message], prompt: str, message: Message) -> str:
        """The answer's text where the template writes the turn otherwise than it prompts for it."""
        if "reasoning_content" not in message and prompt.rstrip().endswith(self.chat.reasoning_tags[0].strip()):
            with_reasoning = self._text([*context, message | {"reasoning_content": MARK}])
            if with_reasoning.startswith(prompt):
                return with_reasoning[len(prompt) :].replace(MARK, "")
        # Earlier turns may differ too, so compare only what follows the turn before.
        marked = [*context[:-1], context[-1] | {"content": (context[-1]["content"] or "") + MARK}]
        prompted = self._prompt(marked).rpartition(MARK)[2]
        _, found, written = self._text([*marked, message]).rpartition(MARK)
        if not found:
            raise TemplateRefusal("the answer cannot be told from its prompt in the text that the chat template makes")
        header = common_length(prompted, written)
        cut_tags = (tag.start() for tag in self.chat.tag.finditer(prompted) if tag.start() < header < tag.end())
        return written[next(cut_tags, header) :]

    def _stopped(self, answer: str, context: list[Message], message: Message) -> str:
        """The answer, ending with the token that stops generation."""
        chat, terminator = self.chat, self.chat.terminator or ""
        answer = answer.removesuffix(chat.surplus).rstrip()
        if "tool_calls" in message and not answer.endswith(terminator):
            return answer + self._missing_after_call(answer, context, message)
        if not chat.closes_answers:
            return answer + terminator
        # Under another model's template, the terminator may be plain text to this tokenizer.
        return answer if terminator in chat.own_tokens else answer + (chat.tokenizer.eos_token or "")

    def _missing_after_call(self, answer: str, context: list[Message], message: Message) -> str:
        """Nothing where calls have a stop token of their own."""
        chat, calls = self.chat, message["tool_calls"]
        if not chat.closes_answers:  # the tool's turn begins
            result = {"role": "tool", "content": MARK, "tool_call_id": calls[0]["id"]}
            called, answered = self._text([*context, message]), self._text([*context, message, result])
            speaker = chat.tag.search(answered, common_length(called, answered))
            return speaker[0] if speaker else chat.terminator or ""
        # Some templates close a list of calls only from its second one on.
        with suppress(TemplateRefusal):
            doubled = self._text([*context, message | {"tool_calls": calls * 2}]).rstrip()
            if doubled.endswith(chat.terminator or MARK):
                return doubled.rpartition(chat.tag.findall(answer)[-1])[2]
        return ""
