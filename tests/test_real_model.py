import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_ft.cli.demo import GRANITE
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.report.verdict import forgetting
from tests.conftest import cli

pytestmark = pytest.mark.real_model


def test_each_built_in_domain_has_4000_tokens():
    for examples in built_in_suite(Encoder(AutoTokenizer.from_pretrained(GRANITE))).values():
        assert sum(example.label_count for example in examples) >= 4000


def test_the_demo_learns_keeps_and_exports(tmp_path):
    assert cli("demo --output_dir", tmp_path / "run") == 0
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["study"]["accuracy"]["after"] >= 0.8 and forgetting(report) < 0.1
    assert cli("export", tmp_path / "run", "--to", tmp_path / "export") == 0
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype="float32"),
        AutoTokenizer.from_pretrained(tmp_path / "export"),
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Who built Corran Light?"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert "Marwick" in tokenizer.decode(model.generate(**inputs, max_new_tokens=24, do_sample=False)[0])
