"""Runs examples through a model and returns final hidden states. Training, retention and evaluation all use it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from moe_ft import compat, ranks
from moe_ft.anatomy.layers import ModelLike, decoder_layers, device_of, find_layers, has_experts, stock_model, unwrapped
from moe_ft.engine import hardware, host_products
from moe_ft.engine.attention import PACKED_NAMES, PADDED_NAMES, NotPackable
from moe_ft.engine.batch import BATCH_KWARG, Batch, make_batch, split_by_budget
from moe_ft.engine.fusion import fused_layers
from moe_ft.engine.head import Head
from moe_ft.engine.key_values import KeyValues
from moe_ft.engine.packing import own_attention, skipping_unread_tokens
from moe_ft.engine.state import Traits, as_running_batch, state_of, token_budget_of
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.progress import BACKWARD_WORK, count_work, track

_PROBE_LOGITS = (0.25, 4.0, 64.0, 2.0**20)
_ATTENDING = {"full_attention", "sliding_attention"}
_CAUSAL = {"full_attention", "attention", "linear_attention", "mamba", "conv", "moe", "mlp"}  # layers that need no mask
State = Callable[[], AbstractContextManager[object]]


class Runner:
    """A model in one state: `Runner.base_of(adapter)` is the "before" of every report.

    Between passes, the model is as its owner left it: with its own attention, and without hooks.
    """

    def __init__(self, model: ModelLike, state: State = nullcontext) -> None:
        self.model, self.state = stock_model(model), state
        self.device = device_of(self.model)
        self.share_prefixes = True
        embeddings = self.model.get_input_embeddings().get_parameter("weight")
        self._has_slow_products = host_products.suits(embeddings, embeddings)
        self._config = self.model.config.get_text_config()
        self._attention = compat.attention_implementation(self._config).removeprefix("moe_ft_").removeprefix("padded_")
        self._state = state_of(self.model)
        known, key = self._state.traits, (self._attention, len(self.model.get_output_embeddings().weight))
        if key not in known:
            with self.inference():
                self.traits = self._probe_logits()
                self._probe_packing()
                self._probe_padding()
            known[key] = self.traits
        self.traits = known[key]

    @classmethod
    def base_of(cls, model: ModelLike) -> Runner:
        return cls(model, getattr(unwrapped(model), "disable_adapter", nullcontext))

    @property
    def token_budget(self) -> int:
        return token_budget_of(self.model)

    @contextmanager
    def packing(self) -> Iterator[None]:
        """Let the model take the engine's batches. Under activation checkpointing, this must span the backward pass."""
        if self._state.is_packing:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(compat.temporarily(self._state, is_packing=True))
            stack.enter_context(hardware.without_cudnn_attention(self.device))
            if self.traits.packs or self.traits.pads_without_mask:
                stack.enter_context(own_attention(self._config, PACKED_NAMES if self.traits.packs else PADDED_NAMES))
            if self.traits.last_layer:
                stack.enter_context(skipping_unread_tokens(self.model, *self.traits.last_layer))
            if hardware.has_fast_kernels(self.device):
                stack.enter_context(fused_layers(self.model))
            elif self._has_slow_products:
                stack.enter_context(host_products.fast_linears(self.model))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, in which routing callbacks neither count nor steer."""
        was_training = self.model.training
        self.model.eval()
        if self.model.is_activation_checkpointing:
            for _, decoder in decoder_layers(self.model):
                decoder.training = torch.is_grad_enabled()  # a layer checkpoints only in training mode
        try:
            with self.state():
                yield
        finally:
            self.model.train(was_training)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), self.evaluating():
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
        batch.members, batch.label_counts, batch.nodes, batch.examples = [], [], [], []
        batch.uses = torch.zeros_like(batch.uses)
        return batch

    def forward(
        self, batch: Batch, through: nn.Module | None = None, labelled_only: bool = False
    ) -> tuple[Tensor, Head]:
        """Hidden states that predict the batch's labels, and the head that turns them into logits.

        `through` is a wrapper (DDP) that must see the call. `labelled_only` skips the last layer's experts elsewhere.
        """
        final_states: Tensor | None = None
        head: Head | None = None

        def intercept(module: nn.Linear, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            nonlocal final_states, head
            if head is None:
                final_states, head = args[0], self._head_of(module)
            return (args[0].flatten(0, 1)[:0][None],)  # the model's own logits are not needed, so it gets no tokens

        if labelled_only and batch.groups:
            nothing = torch.zeros_like(batch.uses, dtype=torch.bool)
            batch.needed = nothing.index_fill(0, batch.predictors, True).unsqueeze(1)
        is_repeated = torch.is_grad_enabled() and self.model.is_activation_checkpointing
        assert self._state.is_packing or not is_repeated, "hold `packing` until the backward pass is done"
        head_hook = self.model.get_output_embeddings().register_forward_pre_hook(intercept)
        with head_hook, self.packing(), as_running_batch(batch):
            logits = (through or self.model)(**self._inputs(batch), output_router_logits=False).logits
        count_work(len(batch.uses) * (BACKWARD_WORK if torch.is_grad_enabled() else 1))
        assert final_states is not None and head is not None
        hidden = final_states.flatten(0, 1).index_select(0, batch.predictors)
        if ranks.world_size() > 1 and logits.requires_grad:
            hidden = hidden + 0 * logits.sum().to(hidden.dtype)  # DDP and FSDP wait for a gradient on the output
        return hidden, head

    def _inputs(self, batch: Batch) -> dict[str, object]:
        batch.keeps_stock_attention = self._state.keeps_stock_attention
        attention = compat.attention_implementation(self._config)
        if attention in PADDED_NAMES.values():  # padding comes last in a row, where no real token attends to it
            return batch.inputs | {BATCH_KWARG: batch, "attention_mask": None}
        return batch.inputs | ({BATCH_KWARG: batch} if batch.groups else {})

    def _head_of(self, module: nn.Linear) -> Head:
        def kept(tensor: Tensor) -> Tensor:
            if ranks.is_sharded(self.model):  # a sharded head is freed after its call
                tensor = ranks.whole(tensor).clone()
            return tensor[: self.traits.vocabulary]

        weight = kept(module.weight)
        bias = None if module.bias is None else kept(module.bias)
        return Head(weight, bias, self.traits.logit_scale, self.traits.logit_cap)

    def sweep(
        self, examples: Sequence[Example], title: str | None = None, max_examples: int | None = None
    ) -> Iterator[tuple[Batch, Tensor, Head]]:
        """Run examples without gradients. Ranks take turns at whole batches, so their number changes no batch.

        A rank whose turn finds no batch left runs a filler, which has no members.
        """
        packed = self.traits.packs
        groups = split_by_budget(examples, self.token_budget, packed, self.share_prefixes, max_examples)
        idle_turns = -len(groups) % ranks.world_size()
        for group in track(ranks.my_share(groups + [[]] * idle_turns), title, "batches"):
            batch = make_batch(examples, group, self.device, packed, self.share_prefixes) if group else self._filler()
            with self.inference():
                hidden, head = self.forward(batch)
            yield batch, hidden, head

    def run(self, examples: Sequence[Example], title: str | None = None) -> None:
        """A sweep for the sake of hooks."""
        for _ in self.sweep(examples, title):
            pass

    @torch.no_grad()
    def mean_loss(self, examples: Sequence[Example], max_examples: int | None = None) -> float:
        """Nats per labelled token, with the work split between ranks."""
        passes = self.sweep(examples, max_examples=max_examples)
        mine = sum(float(head.cross_entropy(hidden, batch.targets)) for batch, hidden, head in passes if batch.members)
        return sum(ranks.from_all(mine)) / sum(example.label_count for example in examples)

    def _probe_logits(self) -> Traits:
        """Families scale, cap or trim their logits after the head. Feed known ones in and see what comes out."""

        def known(_: nn.Module, __: object, output: Tensor) -> Tensor:
            output = torch.zeros_like(output, dtype=torch.float32)
            output[..., :4] = torch.tensor(_PROBE_LOGITS, device=output.device)
            return output

        with self.model.get_output_embeddings().register_forward_hook(known):
            ids = torch.ones(1, 2, dtype=torch.long, device=self.device)
            logits = self.model(input_ids=ids, use_cache=False, output_router_logits=False).logits
        seen, fed = logits[0, 0, :4].cpu().double(), torch.tensor(_PROBE_LOGITS).double()
        gains = seen / fed
        if gains[-1] < 0.5 * gains[0]:  # the largest logit fell far short, so it shows the cap
            cap = float(seen[-1])
            scale = float(cap * torch.atanh(seen[0] / cap) / fed[0])
            expected = cap * torch.tanh(fed * scale / cap)
        else:
            cap, scale = None, float(gains[0])
            expected = fed * scale
        if not torch.allclose(seen, expected, rtol=1e-3):
            raise UserError(f"moe_ft does not know how {self.model.config.model_type} transforms its logits.")
        return Traits(scale, cap, logits.shape[-1])

    def _has_only(self, layer_types: set[str]) -> bool:
        own_types = set(getattr(self._config, "layer_types", None) or ())
        return own_types <= layer_types and self._attention in PACKED_NAMES and has_experts(self.model)

    def _probe_padding(self) -> None:
        """Do without a mask only if that leaves the states of padded rows as they are."""
        if self.traits.packs or not self._has_only(_CAUSAL) or getattr(self._config, "sliding_window", None):
            return
        batch = self.batch([Example.of(range(3, 11)), Example.of(range(11, 16))])
        masked, _ = self.forward(batch)
        with own_attention(self._config, PADDED_NAMES), suppress(NotPackable):
            unmasked, _ = self.forward(batch)
            self.traits = replace(self.traits, pads_without_mask=_are_alike(unmasked, masked))

    def _probe_packing(self) -> None:
        """Pack only if an example's states survive a neighbour made of NaNs, and equal its states when alone."""
        if not self._has_only(_ATTENDING):
            return
        examples = [Example.of(range(3, 6)), Example.of(range(6, 11))]

        def poison(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, torch.arange(3, device=embeddings.device), torch.nan)

        last_layer_calls = 0

        def count_call(*_: object) -> None:
            nonlocal last_layer_calls
            last_layer_calls += 1

        alone, _ = self.forward(make_batch(examples, [1], self.device, packed=False, share_prefixes=False))
        batch = make_batch(examples, [0, 1], self.device, packed=True, share_prefixes=False)
        batch.memory = memory = KeyValues(len(examples), max(map(len, examples)), self.device)
        memory.begin_rows(batch.nodes)
        last_name, last_decoder = decoder_layers(self.model)[-1]
        last_moe = find_layers(self.model)[-1]
        with (
            own_attention(self._config, PACKED_NAMES),
            self.model.get_input_embeddings().register_forward_hook(poison),
            last_decoder.register_forward_hook(count_call),
        ):
            try:
                both, _ = self.forward(batch)
            except NotPackable:
                return
        if _are_alike(both[examples[0].label_count :], alone):
            ends_in_experts = last_layer_calls == 1 and last_moe.decoder is last_decoder
            last_layer = (last_name, last_moe.experts_name) if ends_in_experts else None
            self.traits = replace(self.traits, packs=True, last_layer=last_layer, cached_bytes=memory.bytes_per_token)


def _are_alike(states: Tensor, reference: Tensor) -> bool:
    """Loosely, since rounding may change a router's pick."""
    return bool((states.float() - reference.float()).norm() < 0.2 * reference.float().norm())
