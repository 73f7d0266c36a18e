"""Runs examples through a model and returns final hidden states. Training, retention and evaluation all use it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.anatomy.layers import MoELayer, decoder_layers, device_of, find_layers, has_experts, stock_model
from moe_ft.engine.attention import PACKED_NAMES
from moe_ft.engine.batch import BATCH_KWARG, Batch, make_batch, split_by_budget
from moe_ft.engine.head import Head
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.overlay.model import overlay_model_of
from moe_ft.progress import track

DEFAULT_TOKEN_BUDGET = {"cpu": 2048, "cuda": 8192}
_PROBE_LOGITS = (0.25, 4.0, 64.0, 2.0**20)


@dataclass
class Traits:
    """What probing found out about a model."""

    packs: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None
    vocabulary: int | None = None


class Runner:
    """A model in one state: `Runner.base_of(adapter)` is the teacher and the "before" of every report."""

    def __init__(
        self,
        model: Any,
        token_budget: int | None = None,
        state: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.model, self.state = stock_model(model), state
        self.device = device_of(self.model)
        self.token_budget = token_budget or DEFAULT_TOKEN_BUDGET.get(self.device.type, 2048)
        self.share_prefixes = True
        if "moe_ft_traits" not in vars(self.model):
            self.model.moe_ft_traits = self.traits = Traits()
            with self.inference():
                self._probe_logits()
                self._probe_packing()
        self.traits = self.model.moe_ft_traits

    @classmethod
    def base_of(cls, model: Any, token_budget: int | None = None) -> "Runner":
        wrapped = overlay_model_of(model)
        return cls(model, token_budget, getattr(wrapped or model, "disable_adapter", nullcontext))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, in which routing callbacks neither count nor steer."""
        was_training = self.model.training
        self.model.eval()
        try:
            with self.state():
                yield
        finally:
            self.model.train(was_training)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with self.evaluating(), torch.no_grad():
            yield

    def batches(self, examples: Sequence[Example], at_least: int = 0) -> list[Batch]:
        """Split this rank's examples by the token budget. Ranks of a sharded model get equally many batches."""
        packed = self.traits.packs
        groups = split_by_budget(examples, self.token_budget, packed, self.share_prefixes)
        batches = [make_batch(examples, group, self.device, packed, self.share_prefixes) for group in groups]
        if ranks.is_sharded(self.model):
            at_least = max(at_least, *ranks.from_all(len(batches)))
        return batches + [self._filler() for _ in range(at_least - len(batches))]

    def batch(self, examples: Sequence[Example]) -> Batch:
        """All the examples in one batch, whatever the budget."""
        return make_batch(examples, list(range(len(examples))), self.device, self.traits.packs, self.share_prefixes)

    def _filler(self) -> Batch:
        batch = self.batch([Example.of([0, 0])])
        batch.members, batch.label_counts, batch.nodes = [], [], []
        batch.uses = torch.zeros_like(batch.uses)
        return batch

    def forward(self, batch: Batch, through: Any = None, labelled_only: bool = False) -> tuple[Tensor, Head]:
        """Hidden states that predict the batch's labels, and the head that turns them into logits.

        `through` is a wrapper (DDP) that must see the call. `labelled_only` skips the last layer's experts elsewhere.
        """
        seen: list[Any] = []
        sharded = ranks.is_sharded(self.model)

        def intercept(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            # A sharded head is freed after the call, so it is copied.
            parts = [p if p is None or not sharded else ranks.whole(p).clone() for p in (module.weight, module.bias)]
            seen.extend([args[0], *(p if p is None else p[: self.traits.vocabulary] for p in parts)])
            return (args[0][:1, :1],)

        if labelled_only and batch.groups:
            batch.needed = torch.zeros_like(batch.uses, dtype=torch.bool).index_fill_(0, batch.predictors, True)[
                :, None
            ]
        vars(self.model)["moe_ft_current_batch"] = batch
        try:
            with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
                extra = {BATCH_KWARG: batch} if batch.groups else {}
                logits = (through or self.model)(**batch.inputs, **extra, output_router_logits=False).logits
        finally:
            del vars(self.model)["moe_ft_current_batch"]
        hidden = seen[0].flatten(0, 1).index_select(0, batch.predictors)
        if ranks.world_size() > 1 and logits.requires_grad:
            hidden = hidden + 0 * logits.sum().to(hidden.dtype)  # DDP and FSDP wait for a gradient on the output
        return hidden, Head(seen[1], seen[2], self.traits.logit_scale, self.traits.logit_cap)

    def sweep(
        self, examples: Sequence[Example], title: str | None = None, max_examples: int | None = None
    ) -> Iterator[tuple[Batch, Tensor, Head]]:
        """Run examples without gradients. Ranks take turns at whole batches, so their number changes no batch.

        A rank whose turn finds no batch left runs a filler, which has no members.
        """
        packed = self.traits.packs
        groups = split_by_budget(examples, self.token_budget, packed, self.share_prefixes, max_examples)
        for group in track(ranks.my_share(groups + [[]] * (-len(groups) % ranks.world_size())), title, "batch"):
            batch = make_batch(examples, group, self.device, packed, self.share_prefixes) if group else self._filler()
            with self.inference():
                hidden, head = self.forward(batch)
            yield batch, hidden, head

    @torch.no_grad()
    def mean_loss(self, examples: Sequence[Example], max_examples: int | None = None) -> float:
        """Nats per labelled token, with the work split between ranks."""
        passes = self.sweep(examples, max_examples=max_examples)
        mine = sum(float(head.cross_entropy(hidden, batch.targets)) for batch, hidden, head in passes if batch.members)
        return sum(ranks.from_all(mine)) / sum(example.label_count for example in examples)

    def _probe_logits(self) -> None:
        """Families scale, cap or trim their logits after the head. Feed known ones in and see what comes out."""

        def known(_: Any, __: Any, output: Tensor) -> Tensor:
            output = torch.zeros_like(output, dtype=torch.float32)
            output[..., :4] = torch.tensor(_PROBE_LOGITS)
            return output

        with self.model.get_output_embeddings().register_forward_hook(known):
            logits = self.model(
                input_ids=torch.ones(1, 2, dtype=torch.long, device=self.device), use_cache=False
            ).logits
        seen, fed = logits[0, 0, :4].double().cpu(), torch.tensor(_PROBE_LOGITS).double()
        cap = float(seen[3]) if seen[3] / fed[3] < 0.5 * seen[0] / fed[0] else None
        scale = float((seen[0] if cap is None else cap * torch.atanh(seen[0] / cap)) / fed[0])
        if not torch.allclose(seen, fed * scale if cap is None else cap * torch.tanh(fed * scale / cap), rtol=1e-3):
            raise UserError(f"moe_ft does not know how {self.model.config.model_type} transforms its logits.")
        self.traits.logit_scale, self.traits.logit_cap, self.traits.vocabulary = scale, cap, logits.shape[-1]

    def _probe_packing(self) -> None:
        """Pack only if an example's states survive a neighbour made of NaNs, and equal its states when alone."""
        config = self.model.config.get_text_config()
        stock = config._attn_implementation.removeprefix("moe_ft_")
        plain_layers = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        if stock not in PACKED_NAMES or not plain_layers or not has_experts(self.model):
            return
        examples = [Example.of(range(3, 6)), Example.of(range(6, 11))]

        def poison(_: Any, __: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, torch.arange(3, device=embeddings.device), torch.nan)

        alone = self.forward(make_batch(examples, [1], self.device, False, False))[0].float()
        config._attn_implementation = PACKED_NAMES[stock]
        calls: list[int] = []
        with ExitStack() as stack:
            stack.enter_context(self.model.get_input_embeddings().register_forward_hook(poison))
            stack.enter_context(decoder_layers(self.model)[-1][1].register_forward_hook(lambda *_: calls.append(1)))
            try:
                packed = self.forward(make_batch(examples, [0, 1], self.device, True, False))[0][2:].float()
                self.traits.packs = bool((packed - alone).norm() < 0.2 * alone.norm())
            except Exception:  # a family that cannot take this layout fails in a way of its own
                self.traits.packs = False
        last = find_layers(self.model)[-1]
        if not self.traits.packs:
            config._attn_implementation = stock
        elif len(calls) == 1 and last.decoder is decoder_layers(self.model)[-1][1]:
            _UnreadTokenSkipper(last)


class _UnreadTokenSkipper:
    """Nothing reads the last layer's output at unlabelled positions, so their experts need not run."""

    def __init__(self, layer: MoELayer) -> None:
        self.needed: Tensor | None = None
        self.experts = layer.experts
        self.hook = self.experts.register_forward_pre_hook(self._skip)
        layer.decoder.register_forward_pre_hook(self._enter_layer, with_kwargs=True)

    def _enter_layer(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        self.needed = getattr(kwargs.get(BATCH_KWARG), "needed", None)
        # Skipping goes after every other hook, so that those that count or steer routing see all tokens.
        self.hook.remove()
        self.hook = self.experts.register_forward_pre_hook(self._skip)

    def _skip(self, _: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args if self.needed is None else (args[0], args[1], args[2] * self.needed)
