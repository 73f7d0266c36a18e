"""Finds out what a template can take by giving it small conversations. No template is known by name."""

from dataclasses import replace
from functools import cached_property

from moe_ft.data.chat.format import ChatFormat, TemplateRefusal
from moe_ft.data.chat.style import SAMPLE_DOCUMENT, SAMPLE_TOOL, ReasoningPlace, Style
from moe_ft.data.conversation import Call, Conversation, Turn

_SYSTEM, _USER, _ANSWER = Turn("system", "System"), Turn("user", "User"), Turn("assistant", "Answer")
_CALLS = Call("first", {}, "call00001"), Call("second", {}, "call00002")
_CALLING = Turn("assistant", calls=_CALLS[:1])
# Variable, and its values for reasoning off and on.
_REASONING_SWITCHES: tuple[tuple[str, bool | str, bool | str], ...] = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("reasoning_effort", "none", "high"),
)


class Abilities:
    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat

    def _keeps(self, conversation: Conversation, style: Style) -> bool:
        try:
            return style.first_loss(self.chat, conversation) is None
        except TemplateRefusal:
            return False

    def _takes(self, *turns: Turn) -> bool:
        switch = self.reasoning_switch if any(turn.reasoning for turn in turns) else {}
        return self._keeps(Conversation(turns, options=switch), self.style)

    @cached_property
    def style(self) -> Style:
        thinking = Conversation((_USER, replace(_ANSWER, reasoning="Reasoning")), options=self.reasoning_switch)
        # Tags in the content are the model's own only if the template knows of no others.
        places: list[ReasoningPlace] = ["field", "inline"] if "<think>" in self.chat.reasoning_tags[0] else ["field"]
        place: ReasoningPlace = next((place for place in places if self._keeps(thinking, Style(place))), "spliced")
        styles = [Style(place, as_text, no_content) for no_content in ("", None) for as_text in (False, True)]
        return next((style for style in styles if self._keeps(Conversation((_USER, _CALLING)), style)), styles[0])

    @cached_property
    def reasoning_switch(self) -> dict[str, bool | str]:
        """The variable that turns reasoning on, for a template in which it is off by default."""

        def prompt(**options: bool | str) -> str | None:
            try:
                return self.chat.render([{"role": "user", "content": "User"}], tools=None, prompt=True, **options)
            except TemplateRefusal:
                return None

        for name, off, on in _REASONING_SWITCHES:
            if prompt(**{name: off}) == prompt() and prompt(**{name: on}) not in (prompt(), None):
                return {name: on}
        return {}

    @cached_property
    def developer(self) -> bool:
        """Many templates print any role that they are given, which does not mean that the model knows it."""
        return self.chat.mentions("developer") and self._takes(Turn("developer", "Developer"), _USER, _ANSWER)

    @cached_property
    def system(self) -> bool:
        return self._takes(_SYSTEM, _USER, _ANSWER)

    @cached_property
    def several_systems(self) -> bool:
        return self._takes(_SYSTEM, _SYSTEM, _USER, _ANSWER)

    @cached_property
    def late_system(self) -> bool:
        return self._takes(_SYSTEM, _USER, _ANSWER, _SYSTEM, _USER, _ANSWER)

    @cached_property
    def repeated_roles(self) -> bool:
        return self._takes(_USER, _USER, _ANSWER, _ANSWER)

    @cached_property
    def tools(self) -> bool:
        return self._keeps(Conversation((_USER, _ANSWER), tools=(SAMPLE_TOOL,)), self.style)

    @cached_property
    def documents(self) -> bool:
        return self._keeps(Conversation((_USER, _ANSWER), documents=(SAMPLE_DOCUMENT,)), self.style)

    @cached_property
    def calls(self) -> bool:
        return self._takes(_USER, _CALLING)

    @cached_property
    def any_call_id(self) -> bool:
        return self._takes(_USER, Turn("assistant", calls=(Call("first", {}, "call_with_a_long_id"),)))

    @cached_property
    def parallel_calls(self) -> bool:
        return self._takes(_USER, Turn("assistant", calls=_CALLS))

    @cached_property
    def text_beside_call(self) -> bool:
        return self._takes(_USER, replace(_CALLING, content="Text"))

    @cached_property
    def reasoning_beside_call(self) -> bool:
        return self._takes(_USER, replace(_CALLING, reasoning="Reasoning"))

    @cached_property
    def both_beside_call(self) -> bool:
        return self._takes(_USER, replace(_CALLING, content="Text", reasoning="Reasoning"))
