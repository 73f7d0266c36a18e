"""Stand-ins for the checkpoints that people download, from the command line and from Python."""

import json
import re
import threading
from dataclasses import replace
from functools import cache

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import hf_api

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError, reshape
from moe_ft.files import files_under
from moe_ft.loading import load_tokenizer
from moe_ft.publish.export import export
from moe_ft.storage.checkpoint import Checkpoint
from tests.conftest import cli
from tests.lookalikes import IMAGE_TOKEN, PUBLISHED
from tests.publish.local_hub import TOKEN, LocalHub
from tests.tiny import chat_rows, logits, perturb

CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return cache(lambda name: PUBLISHED[name].save(tmp_path_factory.mktemp(name)))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        for client in (hf_api(), huggingface_hub.hf_api.api):  # both are made once, and keep their endpoint
            monkeypatch.setattr(client, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def files_of(folder):
    return {name: (folder / name).read_bytes() for name in files_under(folder)}


def tensors_of(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def stock(name, folder, **options):
    model, info = PUBLISHED[name].auto_class.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=True, output_loading_info=True, **options
    )
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model


def assert_draft_layer_is_like_the_others(folder):
    checkpoint = Checkpoint(folder)
    drafts = {
        key.partition(".mlp.")[2]: checkpoint.read_key(key).shape for key in checkpoint.extra_keys if ".mlp." in key
    }
    own = {
        name.partition(".mlp.")[2]: t.shape for name, t in checkpoint.model.state_dict().items() if ".1.mlp." in name
    }
    count, outputs, inputs = own.pop("experts.down_proj")
    del own["experts.gate_up_proj"]
    for expert in range(count):
        own |= {f"experts.{expert}.{name}_proj.weight": (inputs, outputs) for name in ("gate", "up")}
        own[f"experts.{expert}.down_proj.weight"] = outputs, inputs
    assert {key: shape for key, shape in drafts.items() if not key.startswith("linear_fc")} == own


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.thinned(4)
def test_a_hub_id_trains_with_the_defaults_and_exports_whole(name, published, hub, train, tmp_path):
    source, run, to = published(name), tmp_path / "run", tmp_path / "export"
    hub.repos["maker/model"] = files_of(source) | {"consolidated.00.pt": b"never fetched"}
    trust = "--trust_remote_code true" * (source / "modeling_own.py").exists()
    assert cli("plan --model maker/model", trust) == 0
    train(run, "--max_steps 2 --learning_rate 1e-2", trust, model="maker/model")
    assert cli("export", run, "--to", to, "--dtype float32", trust) == 0
    assert not list((tmp_path / "hub").rglob("*.pt"))
    assert {file for file in files_under(source) if "safetensors" not in file} <= set(files_under(to))
    shapes = [{key: t.shape[1:] for key, t in tensors_of(f).items() if "scale_inv" not in key} for f in (source, to)]
    assert shapes[0].items() <= shapes[1].items()
    assert json.loads((to / "config.json").read_text())["architectures"] == Checkpoint(source).config.architectures
    assert_close(logits(stock(name, to)), logits(MoEAdapter.from_pretrained(run, dtype=torch.float32).model), **CLOSE)
    tokenizers = [AutoTokenizer.from_pretrained(folder, trust_remote_code=True) for folder in (source, to)]
    assert tokenizers[0]("Hello <s>") == tokenizers[1]("Hello <s>")


@pytest.mark.parametrize("name", sorted(set(PUBLISHED) - {"qwen3_6_fp8"}))  # FP8 needs a GPU in stock transformers
@pytest.mark.thinned(5)
def test_the_cards_class_grows_and_gives_an_adapter_that_peft_loads_on_it(name, published, tmp_path):
    source = published(name)
    tokenizer = load_tokenizer(source, trust_remote_code=True)
    adapter = MoEAdapter(stock(name, source)).add_lora()
    perturb(adapter).save_pretrained(tmp_path / "lora")
    export(tmp_path / "lora", tmp_path / "adapter", "peft", trust_remote_code=True)
    loaded = PeftModel.from_pretrained(stock(name, source), tmp_path / "adapter")
    assert_close(logits(loaded), logits(adapter.model), **CLOSE)

    args = MoETrainingArguments(
        tmp_path / "run", max_steps=2, replay_tokens=400, warm_up_tokens=100, save_strategy="no"
    )
    MoETrainer(adapter.add_experts(2).model, args, chat_rows(8), processing_class=tokenizer).train()
    adapter.save_pretrained(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "export", dtype=torch.float32, trust_remote_code=True)
    reopened = MoEAdapter.from_pretrained(tmp_path / "run", dtype=torch.float32)
    for model in (stock(name, tmp_path / "export"), adapter.merge(), reopened.model):
        assert_close(logits(model), logits(adapter.model), **CLOSE)
    if any(re.match(r"mtp|model.layers.2.mlp", key) for key in tensors_of(source)):
        assert_draft_layer_is_like_the_others(tmp_path / "export")


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_an_export_still_reads_images(name, published, train, tmp_path):
    train(tmp_path / "run", "--replay none --report false --learning_rate 1e-2", model=published(name))
    export(tmp_path / "run", tmp_path / "export", dtype=torch.float32)
    trained = MoEAdapter.from_pretrained(tmp_path / "run", base=stock(name, published(name))).model
    ids = torch.tensor([[5, 398, IMAGE_TOKEN, 399, 6]])

    @torch.no_grad()
    def answer(model, seed):
        pixels = torch.randn(4, 24, generator=torch.Generator().manual_seed(seed))
        image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 2]])}
        return model(input_ids=ids, mm_token_type_ids=(ids == IMAGE_TOKEN).long(), **image).logits[0, -1]

    exported = stock(name, tmp_path / "export")
    assert_close(answer(exported, 0), answer(trained, 0), **CLOSE)
    assert (answer(exported, 0) - answer(exported, 1)).abs().max() > 1e-3
    assert (answer(exported, 0) - answer(stock(name, published(name)), 0)).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["qwen3_5", "glm4_5"])
@pytest.mark.parametrize(
    "operation, options",
    [("prune", {"experts": 4}), ("split", {"factor": 2}), ("split", {"overloaded": 2}), ("share", {})],
)
def test_a_draft_layer_is_reshaped_with_the_others(name, operation, options, published, tmp_path):
    getattr(reshape, operation)(published(name), tmp_path, data=chat_rows(), tokens=400, **options)
    assert_draft_layer_is_like_the_others(tmp_path)
    if "factor" in options:  # it began as a copy of the last layer, and cutting needs no data
        tensors, draft = tensors_of(tmp_path), "mtp.layers.0" if name == "qwen3_5" else "model.layers.2"
        own = Checkpoint(tmp_path).read("model.layers.1.mlp.experts.down_proj")
        assert tensors[f"{draft}.mlp.experts.5.down_proj.weight"].equal(own[5])


@pytest.mark.parametrize("through_python", [False, True])
def test_a_run_keeps_to_the_commit_that_it_trained_on(through_python, published, hub, train, tmp_path):
    first = files_of(published("mixtral"))
    hub.repos["maker/model"] = first | {"chat_template.jinja": b"{{ messages[0].content }}"}
    hub.repos["maker/model"]["config.json"] = json.dumps(
        json.loads(first["config.json"]) | {"rms_norm_eps": 1.0}
    ).encode()
    hub.branches["maker/model"] = {"v1": first}
    if through_python:
        stock("mixtral", "maker/model")
        MoEAdapter(stock("mixtral", "maker/model", revision="v1")).add_lora().save_pretrained(tmp_path / "run")
    else:
        train(tmp_path / "run", "--revision v1 --replay none --report false", model="maker/model")
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["base_revision"] == hub.pin(
        "maker/model", "v1"
    )
    hub.branches["maker/model"]["v1"], hub.commits = hub.repos["maker/model"], 1
    export(tmp_path / "run", tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").read_bytes() == first["chat_template.jinja"]


@pytest.mark.parametrize(
    "quantization, flag",
    [
        ({"quant_method": "awq", "bits": 4}, "nf4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "int8"),
        ({"load_in_4bit": True}, "nf4"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"all": {"weights": {"num_bits": 4}, "input_activations": {"num_bits": 8}}},
            },
            "nf4",
        ),
    ],
)
def test_a_quantised_copy_names_its_original_and_the_flag(quantization, flag, published, hub, refused):
    config = json.loads((published("mixtral") / "config.json").read_text()) | {"quantization_config": quantization}
    card = b"---\nbase_model:\n- maker/model\n---\n"
    hub.repos["other/small"] = {"config.json": json.dumps(config).encode(), "README.md": card}
    assert f"--model maker/model with --quantize {flag}" in refused("plan --model other/small")


def test_a_missing_expert_is_named(tmp_path):
    def lose(folder, config, tensors):
        del tensors["model.layers.1.block_sparse_moe.experts.7.w3.weight"]

    folder = replace(PUBLISHED["mixtral"], quirks=[lose]).save(tmp_path)
    with pytest.raises(UserError, match=r"lacks the tensor model.layers.1.block_sparse_moe.experts.7.w3"):
        Checkpoint(folder)


def test_a_draft_layers_own_embeddings_follow_a_resized_vocabulary(published, tmp_path):
    model = stock("glm4_5", published("glm4_5"))
    model.resize_token_embeddings(402)
    MoEAdapter(model).add_lora().save_pretrained(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "export")
    assert len(tensors_of(tmp_path / "export")["model.layers.2.embed_tokens.weight"]) == 402


def test_eval_finds_the_class_of_an_adapter_and_refuses_one_that_loads_in_part(published, tmp_path, refused):
    model = AutoModelForCausalLM.from_pretrained(published("qwen3_5"), dtype=torch.float32)
    get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).save_pretrained(
        tmp_path / "a"
    )
    command = "eval --eval_tokens 20 --skill_requests 0 --sample_answers 0 --model", tmp_path / "a", "--output_dir"
    assert cli(*command, tmp_path / "out") == 0
    assert json.loads((tmp_path / "out/report.json").read_text())["original"]["prose"]["kl"] > 1e-6
    file = tmp_path / "a/adapter_config.json"
    file.write_text(file.read_text().replace('"v_proj"', '"v_proj", "q_proj"'))
    assert "without 2 tensors" in refused(*command, tmp_path / "other")


def test_a_base_with_other_token_ids_is_refused(train, tmp_path):
    base = PUBLISHED["mixtral"].save(tmp_path / "base")
    train(tmp_path / "run", "--replay none --report false --max_steps 1", model=base)
    content = json.loads((base / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (base / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="another tokenizer"):
        export(tmp_path / "run", tmp_path / "export")
