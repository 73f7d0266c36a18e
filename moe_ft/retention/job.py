"""What a run is about to learn, and the amounts of retention that follow from its size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase, TrainingArguments

from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.foreign import Collator, sample_examples
from moe_ft.errors import UserError
from moe_ft.example import Example, shared_length, take_tokens
from moe_ft.retention.answers import labelled_at_answers, trains_tool_calls

MIN_REPLAY_TOKENS, MAX_REPLAY_TOKENS = 10_000, 500_000
_REPLAY_SHARE = 0.04
# Anchor tokens over the run: a share of the training tokens, but short runs can afford more.
ANCHOR_SHARE, _SHORT_RUN_ANCHOR_TOKENS = 0.15, 10_000
MIN_PASS_TOKENS = 192  # below this a pass costs more in reading weights than in arithmetic
_PREFIX_SAMPLE = 64
_JUDGED_SAMPLE, _MOST_JUDGED_TOKENS = 2048, 1_000_000
_PROBE_SHARE, _FEWEST_PROBE_EXAMPLES, _MOST_PROBE_TOKENS = 0.15, 8, 65_536


@dataclass(frozen=True)
class Job:
    examples: Examples  # the training data, or a fair sample of it
    encoder: Encoder
    steps: int = 1
    rows_per_step: int = 1
    seed: int = 0
    has_answers: bool = True  # False for prompts alone, as in reinforcement learning
    earlier_domains: Sequence[Examples] = ()  # replayed too
    measured: Sequence[Examples] = ()  # never replayed
    held_out: Examples | None = None  # of the new data
    questions: Sequence[str] = ()  # on documents, if the run teaches facts
    earlier_tests: Sequence[Examples] = ()  # held out of the earlier domains

    @classmethod
    def of_trainer(
        cls,
        dataset: Iterable[object] | Dataset | None,
        tokenizer: PreTrainedTokenizerBase | None,
        collator: Collator | None,
        args: TrainingArguments,
        steps: int,
    ) -> Job:
        """From what any trainer holds."""
        if tokenizer is None:
            raise UserError("Retention needs the tokenizer. Give it to the trainer as processing_class.")
        encoder = Encoder(tokenizer, date=getattr(args, "template_date", None))
        examples, has_answers = sample_examples(dataset, encoder, collator)
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        return cls(examples, encoder, steps, rows, args.seed, has_answers)

    @property
    def tokens(self) -> int:
        """About how many the run will compute, once the start that all examples share is left out."""
        sample = self.examples.shuffled()[:_PREFIX_SAMPLE]
        shared = min(shared_length(example.ids, sample[0].ids) for example in sample) if len(sample) > 1 else 0
        rows = self.steps * min(self.rows_per_step, self.examples.row_count)
        return int(rows * max(self.examples.row_lengths.mean() - shared, 1))

    @property
    def replay_tokens(self) -> int:
        """Replay grows with the run, so that a long run does not learn a small sample by heart."""
        return int(min(max(_REPLAY_SHARE * self.tokens, MIN_REPLAY_TOKENS), MAX_REPLAY_TOKENS))

    @property
    def anchor_tokens(self) -> float:
        wanted = max(self.tokens / 2, self.steps * MIN_PASS_TOKENS)  # a pass at every step
        return max(ANCHOR_SHARE * self.tokens, min(_SHORT_RUN_ANCHOR_TOKENS, wanted))

    def _judged_sample(self) -> list[Example]:
        return take_tokens(self.examples.shuffled()[:_JUDGED_SAMPLE], _MOST_JUDGED_TOKENS)

    @cached_property
    def some_examples(self) -> Examples:
        """What retention judges the new data by."""
        return Examples.store(labelled_at_answers(self._judged_sample(), self.encoder))

    @property
    def calls_tools(self) -> bool:
        return trains_tool_calls(self._judged_sample(), self.encoder)

    def probe(self, passes: int) -> list[Example]:
        """Held-out rows, or else training rows, that are cheap to measure `passes` times."""
        pool = (self.held_out or self.examples).shuffled()
        affordable = take_tokens(pool, min(int(_PROBE_SHARE * self.tokens / passes), _MOST_PROBE_TOKENS))
        return affordable if len(affordable) >= _FEWEST_PROBE_EXAMPLES else list(pool[:_FEWEST_PROBE_EXAMPLES])

    @property
    def final_probe(self) -> list[Example]:
        """For choices that are made once: all held-out rows, within reason."""
        return take_tokens(self.held_out.shuffled(), _MOST_PROBE_TOKENS) if self.held_out else []

    def sample(self, tokens: int) -> list[Example]:
        return take_tokens(self.examples.shuffled(), tokens)
