"""Tiny random models of every MoE family, and a byte tokenizer."""

import json
import random
from dataclasses import fields

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast

from moe_ft.example import Example

VOCABULARY = 264
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# Each value is given to every one of these config fields that a family has.
_SIZES = [
    (VOCABULARY, "vocab_size unpadded_vocab_size"),
    (32, "hidden_size d_model index_head_dim mamba_head_dim"),
    (24, "intermediate_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (
        24,
        "shared_experts_intermediate_size dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp",
    ),
    (24, "ffn_hidden_size expert_ffn_hidden_size moe_shared_expert_intermediate_size mlp_only_intermediate_size"),
    (16, "head_dim global_head_dim swa_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank"),
    (
        16,
        "q_lora_rank o_lora_rank linear_head_dim linear_key_head_dim linear_value_head_dim indexer_head_dim hc_lowrank",
    ),
    (16, "mamba_d_state mamba_chunk_size ssm_state_size chunk_size block_size router_hidden_size loop_gate_rank"),
    (64, "index_topk indexer_budget rel_extent"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k"),
    (2, "num_hidden_layers num_layers num_attention_heads num_key_value_heads swa_num_attention_heads o_groups"),
    (2, "swa_num_key_value_heads index_n_heads index_num_heads indexer_n_heads linear_num_heads linear_num_key_heads"),
    (2, "linear_num_value_heads mamba_n_heads mamba_num_heads zero_expert_num"),
    (1, "first_k_dense_replace num_dense_layers n_group topk_group n_groups indexer_kv_heads n_shared_experts"),
    (0, "pad_token_id bos_token_id eos_token_id hidden_size_per_layer_input"),
    (False, "use_mamba_kernels"),
    (True, "enable_moe_block is_moe"),
]
_GROUPED = {"n_group": 2, "topk_group": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SECOND_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_SPECIAL = {
    "afmoe": {"global_attn_every_n_layers": 2},
    **dict.fromkeys(["axk1", "beam"], _GROUPED | _SECOND_SPARSE),
    **dict.fromkeys(["axk2", "laguna"], _SECOND_SPARSE),
    "bailing_hybrid": _GROUPED | {"layer_group_size": 2},
    **dict.fromkeys(["deepseek_v3", "deepseek_v32"], _GROUPED | {"num_hidden_layers": 3}),
    "deepseek_v4": {"head_dim": 32, "partial_rotary_factor": 0.5, "mlp_layer_types": ["hash_moe", "moe"]},
    "dots3_note_text": _SECOND_SPARSE | {"head_dim": 32, "layer_types": ["full_attention"] * 2},
    "ergo": {"global_attention_every_n_layers": 2},
    "flint": {"mlp_only_layers": [0]},
    "kolibri1_1": {"mlp_only_layers": [0], "index_num_heads": 1},
    "exaone_moe": {"num_hidden_layers": 4},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID | {"mlp_layer_types": ["sparse"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "floor_scale": 4},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 1},
    "minimax_m3_vl_text": {"rotary_dim": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": 4},
    **dict.fromkeys(["lara_mini", "qwen3_next", "qwen3_5_moe_text"], _HYBRID),
    **dict.fromkeys(["qwen4_exp_text", "qwen4_moe_text"], _HYBRID | {"indexer_compress_ratio": 4}),
    "zaya": {"num_experts_per_tok": 1},
}
COMPOSITE = ["gemma4", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"]
_ORDINARY = """aria_text cohere2_moe deepseek_v2 dots1 ernie4_5_moe flex_olmo glm4_moe glm4_moe_lite glm_moe_dsa
gpt_oss granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling2_text inkling_text kolibri1
longcat_flash mellum minicpm5_moe minimax minimax_m2 mixtral olmoe phimoe qwen2_moe qwen3_moe solar_open"""
FAMILIES = sorted([*_ORDINARY.split(), *_SPECIAL, *COMPOSITE])
# A selection bias with groups, renormalised top-k, a softmax that is not renormalised, and a bias on probabilities.
ROUTING_KINDS = ["deepseek_v3", "granitemoe", "olmoe", "ernie4_5_moe"]


def tiny_config(family, **overrides):
    kind = CONFIG_MAPPING[family]
    if family in COMPOSITE:
        return kind(text_config=tiny_config(f"{family}_text", **overrides).to_dict())
    known = {item.name for item in fields(kind)}
    sizes = {key: value for value, keys in _SIZES for key in keys.split() if key in known}
    return kind(**sizes | _SPECIAL.get(family, {}) | overrides)


def tiny_model(family="granitemoe", seed=0, **overrides):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **overrides), dtype=torch.float32).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            # Default initialisation leaves some routers at zero, and experts too faint to test.
            if tensor.ndim > 1 and any(part in name for part in ("experts", "router", ".gate.")):
                tensor.normal_(std=0.02 if "bias" in name else 0.2)
        for name, tensor in model.named_buffers():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).argsort(1)[:, : tensor.shape[1]])
    return model


def tiny_tokenizer(template=TEMPLATE, extra_tokens=()):
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>")
    tokenizer.add_tokens(["<|system|>", "<|user|>", "<|assistant|>", *extra_tokens], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def save_tiny(folder, family="granitemoe", **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def chat_rows(count=48, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("xyzqw", k=rng.randint(2, 9))) for _ in range(count)]
    return [
        {"prompt": f"{word} {number}?", "completion": "yes" if word < "y" else "no"}
        for number, word in enumerate(words)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def random_examples(count=5, seed=0, longest=14):
    """Examples of mixed lengths, most of which share a prefix."""
    rng = random.Random(seed)
    prefixes = [[], [7, 8, 9], [7, 8, 9, 10, 11]]
    rows = [rng.choice(prefixes) + rng.choices(range(3, 250), k=rng.randint(3, longest)) for _ in range(count)]
    return [Example.of(row, start=rng.randint(1, len(row) - 1)) for row in rows]


IDS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(input_ids=ids, use_cache=False).logits.float()


@torch.no_grad()
def perturb(adapter, scale=0.05):
    """Stands in for training: every trainable tensor moves."""
    generator = torch.Generator().manual_seed(1)
    for tensor in adapter.model.overlay.parameters():
        if tensor.requires_grad:
            tensor += scale * torch.randn(tensor.shape, generator=generator).to(tensor.device)
    return adapter


def plain_loss(model, examples):
    """The summed loss, one example at a time through the model's ordinary forward pass."""
    total = 0
    for example in examples:
        ids, mask = torch.tensor(example.ids), torch.tensor(example.labelled)
        predicted = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        total = total + torch.nn.functional.cross_entropy(predicted[mask[1:]], ids[mask], reduction="sum")
    return total


def use_tiles(monkeypatch, kind):
    monkeypatch.setattr("moe_ft.engine.experts.tile_kind", lambda *_: kind)
