"""What `moe-ft chat` does: answers from a tuned model, and from its base, as they are written."""

from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import TextStreamer

from moe_ft.data.conversation import Conversation, Turn
from moe_ft.data.encoder import Encoder
from moe_ft.engine.generation import Request, generate
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.progress import printable, say
from moe_ft.settings import DataSettings, LoadSettings
from moe_ft.workflows.tuned import Tuned

_ANSWER_SHARE = 0.25  # of the context, at most, is kept free of history


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


@dataclass
class _Speaker:
    """Each has a history of its own answers."""

    name: str
    runner: Runner
    history: list[Turn] = field(default_factory=list)


class Chat:
    def __init__(
        self, load: LoadSettings, base: str | None, compares: bool, system: str | None, limit: int, seed: int | None
    ) -> None:
        tuned = Tuned(load, base, needs_base=compares)
        self.encoder: Encoder = tuned.encoder(DataSettings())
        self.system = (Turn("system", system),) if system else ()
        if system and not self.encoder.tokenizer.chat_template:
            raise UserError("--system needs a model with a chat template.")
        self.limit, self.seed = limit, seed
        self.speakers = [_Speaker("tuned", tuned.runner)] + ([_Speaker("base", tuned.base_runner)] if compares else [])

    def clear(self) -> None:
        for speaker in self.speakers:
            speaker.history.clear()

    def answer(self, request: str) -> None:
        for speaker in self.speakers:
            prompt = self._prompt(speaker.history, request)
            if len(self.speakers) > 1:
                print(f"{speaker.name + ':':<7}", end="", flush=True)
            speaker.history += [Turn("user", request), Turn("assistant", self._write(speaker.runner, prompt))]

    def _prompt(self, history: list[Turn], request: str) -> np.ndarray:
        """The oldest turns leave the history if the model has no room for them and for an answer."""
        context = self.encoder.limit
        assert context
        if (alone := len(self._encoded([], request))) >= context.tokens:
            raise UserError(f"This message has {alone} tokens, which is beyond {context.reason}.")
        room = context.tokens - min(self.limit, int(_ANSWER_SHARE * context.tokens))
        while len(prompt := self._encoded(history, request)) > room and history:
            say(f"The oldest exchange is forgotten, for {context.reason}.")
            del history[:2]
        return prompt

    def _encoded(self, history: list[Turn], request: str) -> np.ndarray:
        encoder = self.encoder
        if not encoder.tokenizer.chat_template:  # as prompts were trained: each by itself, before a line break
            return np.array([*encoder.tokens.opening, *encoder.tokens.encode(f"{request}\n")])
        return encoder.tokens.encode(encoder.prompt_text(Conversation((*self.system, *history, Turn("user", request)))))

    def _write(self, runner: Runner, prompt: np.ndarray) -> str:
        encoder, printer = self.encoder, _Printer(self.encoder.tokenizer, clean_up_tokenization_spaces=False)
        assert encoder.limit
        stops = encoder.chat.stop_tokens(runner.model.generation_config)

        def show(token: int) -> None:
            if token not in stops:
                printer.put(torch.tensor([token]))

        limit = min(self.limit, encoder.limit.tokens - len(prompt))
        (tokens,) = generate(runner, [Request(prompt, limit, stops, self.seed, show)], len(encoder.tokenizer), None)
        printer.end()
        if tokens[-1] not in stops:
            cause = ". --max_new_tokens allows more" if limit == self.limit else f", for {encoder.limit.reason}"
            say(f"The answer was cut at {limit} tokens{cause}.")
        return encoder.tokens.decode([token for token in tokens if token not in stops])
