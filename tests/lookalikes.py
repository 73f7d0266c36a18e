"""Tiny stand-ins for published checkpoints, with the classes, nesting, tensor names and side files of the real ones."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.data.templates import tokenizer_for

_SMALL = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_ROUTED = _SMALL | {"num_key_value_heads": 1, "intermediate_size": 48, "num_experts_per_tok": 2}
_NARROW = _ROUTED | {"moe_intermediate_size": 24, "head_dim": 16}
_LATENT = _ROUTED | {
    **dict.fromkeys(("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    **dict.fromkeys(("first_k_dense_replace", "n_group", "topk_group"), 1),
    **{"num_key_value_heads": 2, "n_routed_experts": 8, "moe_intermediate_size": 24, "q_lora_rank": None},
}
_DELTA_NET = _NARROW | {
    **{"num_experts": 8, "shared_expert_intermediate_size": 16, "layer_types": ["linear_attention", "full_attention"]},
    **{f"linear_{name}": size for name, size in (("key_head_dim", 8), ("value_head_dim", 8))},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_TOKEN = 396
_QWEN_VISION = {
    "vision_config": {
        **{"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        **{"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": [0]},
    },
    **{"image_token_id": IMAGE_TOKEN, "video_token_id": 397, "vision_start_token_id": 398, "vision_end_token_id": 399},
}


def _three_axes(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections, **more}}


@dataclass
class Published:
    kind: str
    settings: dict
    template: str
    quirks: list[Callable[[Path, dict, dict], None]] = field(default_factory=list)  # on folder, config and tensors
    shard_of: Callable[[str], str] = lambda key: f"model-0000{1 + ('.0.' in key)}-of-00002.safetensors"

    @property
    def auto_class(self):
        """The one that its card names."""
        return AutoModelForImageTextToText if "vision_config" in self.settings else AutoModelForCausalLM

    def save(self, folder):
        torch.manual_seed(0)
        config = AutoConfig.for_model(self.kind, **json.loads(json.dumps(self.settings)))
        self.auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer_for(self.template).save_pretrained(folder)
        config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        (folder / "model.safetensors").unlink()
        for key in [key for key in tensors if re.search(r"experts|\.gate\.|router", key) and tensors[key].ndim > 1]:
            tensors[key] = 0.2 * torch.randn_like(tensors[key])  # or the experts would be too faint to test
        if "vision_config" in config:
            (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
        for quirk in self.quirks:
            quirk(folder, config, tensors)
        places = {key: self.shard_of(key) for key in tensors}
        for name in set(places.values()):
            own = {key: tensor.contiguous().clone() for key, tensor in tensors.items() if places[key] == name}
            save_file(own, folder / name, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def _one_by_one(tensors):
    """Stacks of experts as a tensor for each."""
    for key, tensor in tensors.items():
        stem, _, leaf = key.rpartition(".")
        if not stem.endswith("experts"):
            yield key, tensor
            continue
        names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrix in enumerate(tensor):
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                yield f"{stem}.{expert}.{name}.weight", part


def _draft_layer(prefix):
    def add(folder, config, tensors):
        last = {key: t for key, t in tensors.items() if re.match(r"model\.(language_model\.)?layers\.1\.", key)}
        tensors |= {prefix + key.partition("layers.1.")[2]: tensor for key, tensor in _one_by_one(last)}
        if "model.embed_tokens.weight" in tensors:
            tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]

    return add


def _fp8(folder, config, tensors):
    separate = dict(_one_by_one(tensors))
    tensors.clear()
    for key, tensor in separate.items():
        if re.search(r"experts\.\d", key):
            blocks = tensor.float().unflatten(0, (-1, 8)).unflatten(2, (-1, 8))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensor = (blocks / scales).reshape(tensor.shape).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0]
        tensors[key] = tensor
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}


def _turned_experts(folder, config, tensors):
    tensors |= {key: tensor.mT for key, tensor in tensors.items() if ".experts." in key}


def _template_in_the_processors_file(folder, config, tensors):
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").unlink()


def _own_code(folder, config, tensors):
    model = config["architectures"][0]
    settings = model.replace("ForCausalLM", "Config")
    (folder / "sizes.py").write_text(f"from transformers import {settings} as Stock\n")
    (folder / "configuration_own.py").write_text("from .sizes import Stock\n\n\nclass OwnConfig(Stock):\n    pass\n")
    (folder / "modeling_own.py").write_text(
        f"from transformers import {model}\n\nfrom .configuration_own import OwnConfig\n\n\n"
        f"class OwnModel({model}):\n    config_class = OwnConfig\n"
    )
    config["auto_map"] = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}


def _own_tokenizer(folder, config, tensors):
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    (folder / "tokenization_own.py").write_text(
        "import tokenizers\nimport transformers\n\n\nclass OwnTokenizer(transformers.PreTrainedTokenizerFast):\n"
        "    vocab_files_names = {'vocab_file': 'tiktoken.model'}\n\n    @classmethod\n"
        "    def convert_to_native_format(cls, vocab_file=None, trust_remote_code=False, **rest):\n"
        "        return {**rest, 'tokenizer_object': tokenizers.Tokenizer.from_file(vocab_file)}\n"
    )
    file = folder / "tokenizer_config.json"
    named = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))


_QWEN3_5 = {"text_config": _DELTA_NET | _three_axes([2, 1, 1], partial_rotary_factor=0.5), **_QWEN_VISION}
_GEMMA4 = _SMALL | {
    **{"num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1},
    **{"attention_k_eq_v": True, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
    **{"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
    **{"intermediate_size": 48, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
}
_LLAMA4 = _ROUTED | {
    **{"head_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 48},
    **{"interleave_moe_layer_step": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 16},
}
_NEMOTRON = _NARROW | {
    **{"layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": 4, "n_routed_experts": 8},
    **{"mamba_num_heads": 2, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 16},
    "moe_shared_expert_intermediate_size": 16,
}
PUBLISHED = {
    "gemma4": Published(
        "gemma4",
        {"text_config": _GEMMA4, "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}},
        "gemma4_v10",
    ),
    "qwen3_vl": Published(
        "qwen3_vl_moe",
        {"text_config": _NARROW | {"num_experts": 8} | _three_axes([4, 2, 2]), **_QWEN_VISION},
        "qwen3_vl",
        [_turned_experts, _template_in_the_processors_file],
    ),
    "mistral_small4": Published(
        "mistral3",
        {
            "text_config": _LATENT | {"model_type": "mistral4", "q_lora_rank": 16},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8},
            "tie_word_embeddings": False,
        },
        "mistral_medium_3_5",
    ),
    "llama4": Published(
        "llama4",
        {"text_config": _LLAMA4, "vision_config": _TOWER | {"image_size": 28, "vision_output_dim": 16}},
        "llama3_1",
    ),
    "moonlight": Published("deepseek_v3", _LATENT, "qwen2_5", [_own_code, _own_tokenizer]),
    "deepseek_v2_lite": Published("deepseek_v2", _LATENT | {"n_shared_experts": 2}, "deepseekv3", [_own_code]),
    "nemotron3_nano": Published("nemotron_h", _NEMOTRON, "nemotron_3_nano", [_own_code]),
    "qwen3_5": Published("qwen3_5_moe", _QWEN3_5, "qwen3_6", [_draft_layer("mtp.layers.0.")]),
    "qwen3_6_fp8": Published(
        "qwen3_5_moe",
        _QWEN3_5,
        "qwen3_6",
        [_draft_layer("mtp.layers.0."), _fp8],
        lambda key: f"layers-{int('.1.' in key)}.safetensors",
    ),
    "qwen3_next": Published("qwen3_next", _DELTA_NET, "qwen3_instruct_2507", [_draft_layer("mtp.layers.0.")]),
    "glm4_5": Published(
        "glm4_moe",
        _NARROW | {"n_routed_experts": 8, "first_k_dense_replace": 1, "attention_bias": True},
        "glm4moe",
        [_draft_layer("model.layers.2.")],
    ),
    "glm4_7_flash": Published(
        "glm4_moe_lite", _LATENT | {"q_lora_rank": 16}, "glm4_7", [_draft_layer("model.layers.2.")]
    ),
    "lfm2": Published(
        "lfm2_moe",
        _NARROW | {"num_experts": 8, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
        "lfm2",
    ),
    "mixtral": Published("mixtral", _ROUTED | {"num_local_experts": 8, "output_router_logits": True}, "mistral"),
}
