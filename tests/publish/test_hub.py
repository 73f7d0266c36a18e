"""The real client against a local server. huggingface_hub reads HF_ENDPOINT on import, so each test has a process."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from huggingface_hub import ModelCard

from tests.conftest import train_flags
from tests.publish.local_hub import TOKEN, LocalHub
from tests.tiny import chat_rows

PRELUDE = """
import torch
from moe_ft import MoEAdapter
from moe_ft.cli.main import main
from moe_ft.publish import hub
from tests.tiny import logits
hub._WAITS = (0, 0, 0)
"""


@pytest.fixture
def hub(base):
    with LocalHub() as server:
        server.repos["owner/base"] = {file.name: file.read_bytes() for file in base.iterdir()}
        server.repos["owner/base"]["README.md"] = b"---\nlicense: apache-2.0\n---\n"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    def run(script):
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_XET": "1",
        }
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()
        }
        result = subprocess.run(
            [sys.executable, "-c", PRELUDE + script], env=inherited | settings, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stderr

    return run


def test_every_format_is_published_privately_and_its_snippet_runs(hub, python, data, tmp_path):
    run = tmp_path / "run"
    flags = "--method lora --save_steps 3 --learning_rate 1e-2 --push_to_hub --hub_model_id merged --hub_token", TOKEN
    python(f"""
assert main({train_flags("owner/base", data, run, *flags)}) == 0
assert main(["push", "{run}", "--to", "owner/peft", "--format", "peft", "--public"]) == 0
MoEAdapter.from_pretrained("{run}").push_to_hub("overlay", "overlay")
""")
    assert hub.private == {"owner/merged": True, "owner/peft": False, "owner/overlay": True}
    assert hub.commits == 5 and max(map(len, hub.parts.values())) > 1
    assert not [name for name in hub.repos["owner/merged"] if "adapter" in name]  # the pushed checkpoints are gone

    cards = {name: ModelCard(hub.repos[name]["README.md"].decode()) for name in hub.private}
    metadata = cards["owner/merged"].data
    assert (metadata.base_model, metadata.base_model_relation, metadata.library_name) == (
        "owner/base",
        "finetune",
        "transformers",
    )
    assert metadata.license == "apache-2.0" and "kl_to_base" in {result.metric_type for result in metadata.eval_results}
    assert "forgetting.png" in hub.repos["owner/merged"]

    sample = json.loads((run / "private/domains.json").read_text())["run"]["train"][0]["input_ids"]
    secrets = [
        TOKEN,
        str(tmp_path.parent),
        json.dumps(sample),
        *(row["prompt"] for row in chat_rows() if len(row["prompt"]) > 7),
    ]
    assert not [secret for secret in secrets if secret.encode() in hub.received]
    assert TOKEN not in (run / "run.yaml").read_text()

    check = f"""
expected = logits(MoEAdapter.from_pretrained("{run}", dtype=torch.float32).model)
torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-3)
"""
    python("".join(re.search(r"```python\n(.*?)```", card.text, re.S)[1] + check for card in cards.values()))


def test_refusals_and_retries(hub, python, base, data, finished_run, tmp_path):
    hub.failures = [429, 503, 500, 500, 429, 502]
    push = ["push", str(finished_run), "--to", "owner/model", "--format", "overlay"]
    train = train_flags(base, data, tmp_path / "run", "--push_to_hub")
    errors = python(f"""
assert main({train} + ["--hub_token", "wrong"]) == 2
assert main({train} + ["--hub_model_id", "not a name"]) == 2
assert main({train} + ["--hub_model_id", "stranger/model"]) == 2
assert main({push}) == 2
assert main({push}) == 0
pushed, local = MoEAdapter.from_pretrained("owner/model", "{base}"), MoEAdapter.from_pretrained("{finished_run}")
assert torch.equal(logits(pushed.model), logits(local.model))
""")
    for message in ("did not accept the token", "not a repository name", "cannot write to stranger", "the run is safe"):
        assert message in errors
    assert not (tmp_path / "run").exists() and hub.commits == 1
    assert str(base).encode() not in hub.received


def test_a_revision_is_obeyed_and_main_is_untouched(hub, python, data, finished_run, tmp_path):
    main = dict(hub.repos["owner/base"])
    hub.repos["owner/model"], hub.private["owner/model"], hub.tags["owner/model"] = dict(main), True, ["v1"]
    flags = "--method lora --replay none --report false --save_steps 3 --push_to_hub --hub_model_id model"
    train = train_flags("owner/base", data, tmp_path / "run", flags, "--hub_format overlay")
    errors = python(f"""
assert main({train} + ["--hub_revision", "v1"]) == 2
assert main({train} + ["--hub_revision", "two words"]) == 2
assert main({train} + ["--hub_revision", "try/one"]) == 0
assert main(["push", "{finished_run}", "--to", "owner/model", "--revision", "two"]) == 0
local = MoEAdapter.from_pretrained("{tmp_path / "run"}")
assert local.push_to_hub("fresh", "peft", revision="three").endswith("owner/fresh/tree/three")
assert torch.equal(logits(MoEAdapter.from_pretrained("owner/model", revision="try/one").model), logits(local.model))
""")
    assert "v1 is a tag" in errors and "must be a branch name" in errors
    assert hub.repos["owner/model"] == main and hub.repos["owner/fresh"] == {}
    branches, overlay_upload = (
        hub.branches["owner/model"],
        {"README.md", "adapter_config.json", "adapter_model.safetensors"},
    )
    assert set(branches["try/one"]) == set(hub.branches["owner/fresh"]["three"]) == overlay_upload
    assert branches["two"]["model.safetensors"] != main["model.safetensors"]
    assert b"from_pretrained('owner/model', revision='two')" in branches["two"]["README.md"]


def test_a_checkpoint_leaves_the_published_model_alone(hub, python, data, tmp_path):
    published = dict(hub.repos["owner/base"])
    hub.repos["owner/model"], hub.private["owner/model"] = dict(published), True
    python(f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
from moe_ft import MoETrainer, MoETrainingArguments
adapter = MoEAdapter(AutoModelForCausalLM.from_pretrained("owner/base")).add_lora()
args = MoETrainingArguments("{tmp_path / "model"}", max_steps=2, save_steps=1, replay="none", push_to_hub=True)
trainer = MoETrainer(adapter.model, args, "{data}", processing_class=AutoTokenizer.from_pretrained("owner/base"))
trainer.train()
assert main(["push", "{tmp_path / "model/checkpoint-2"}", "--to", "model", "--format", "overlay"]) == 0
trainer.push_to_hub(revision="final")
with adapter.disabled():
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("owner/model")), logits(adapter.model))
latest = MoEAdapter.from_pretrained("owner/model", dtype=torch.float32)
torch.testing.assert_close(logits(latest.model), logits(adapter.model))
""")
    files = hub.repos["owner/model"]
    assert published.items() <= files.items() and hub.commits == 4
    assert set(files) - set(published) == {
        "moe_ft-checkpoint/adapter_config.json",
        "moe_ft-checkpoint/adapter_model.safetensors",
    }
    assert set(hub.branches["owner/model"]["final"]) == set(published)


def test_a_private_push_to_a_public_repository_is_refused(hub, python, base, data, finished_run, tmp_path):
    hub.repos["owner/open"], hub.private["owner/open"] = {}, False
    push = ["push", str(finished_run), "--to", "open", "--format", "overlay"]
    train = train_flags(base, data, tmp_path / "run", "--replay none --report false --push_to_hub --hub_model_id open")
    errors = python(f"""
import os, pytest
assert main({push}) == 2
assert main({train}) == 2 and not os.path.exists("{tmp_path / "run"}")
with pytest.raises(ValueError, match="is public"):
    MoEAdapter.from_pretrained("{finished_run}").push_to_hub("open")
assert not hub.HfApi().list_repo_files("owner/open")
assert main({push} + ["--public"]) == 0
assert main({train} + ["--hub_private_repo", "false", "--hub_strategy", "end"]) == 0
""")
    assert errors.count("owner/open exists and is public") == 2 and hub.commits == 2


def test_stale_files_go_and_the_users_stay(hub, python, base, train, tmp_path):
    """The new template is inside tokenizer_config.json, where any template file would override it."""
    model = shutil.copytree(base, tmp_path / "model")
    template = (model / "chat_template.jinja").read_text()
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    (model / "chat_template.jinja").unlink(), (model / "generation_config.json").unlink()
    train(tmp_path / "run", "--replay none --report false", model=model)
    stale = """chat_template.jinja chat_template.json additional_chat_templates/tool_use.jinja special_tokens_map.json
        added_tokens.json tokenizer.model vocab.json merges.txt generation_config.json forgetting.png
        model-00001-of-00002.safetensors model.safetensors.index.json adapter_config.json""".split()  # noqa: SIM905
    users = [".gitattributes", "LICENSE", "tokenizer_notes.json", "model_old.safetensors", "models/model.safetensors"]
    hub.repos["owner/model"], hub.private["owner/model"] = dict.fromkeys(stale + users, b"old"), True
    python(f"""
from transformers import AutoTokenizer
assert main(["push", "{tmp_path / "run"}", "--to", "model"]) == 0
assert AutoTokenizer.from_pretrained("owner/model").chat_template == {template!r}
""")
    assert [name for name, content in hub.repos["owner/model"].items() if content == b"old"] == users
