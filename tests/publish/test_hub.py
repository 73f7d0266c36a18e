"""The real client against a local server. huggingface_hub reads HF_ENDPOINT on import, so each test has a process."""

import json
import os
import re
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
    assert "adapter_config.json" not in hub.repos["owner/merged"]  # the overlay pushed during training is gone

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
