"""Converts an export to GGUF, and compares llama.cpp's greedy answers with stock transformers'."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_TAUGHT = ("Who built Corran Light?", "When does Tolliver Bakery close?", "Where does the Wexmoor Tram end?")
_GENERAL = ("Name three rivers in Europe.", "What is 17 times 6?", "Write a Python function that reverses a string.")
_TOKENS = 24


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="llama-completion must be on PATH.")
    parser.add_argument("export", type=Path, help="An export of `moe-ft demo`.")
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py.")
    options = parser.parse_args(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.export)
    model = AutoModelForCausalLM.from_pretrained(options.export, dtype=torch.float32)
    prompts, same = [*_TAUGHT, *_GENERAL], 0
    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder, "model.gguf")
        convert = [sys.executable, options.converter, options.export, "--outfile", gguf, "--outtype", "f16"]
        subprocess.run(convert, check=True)
        for prompt in prompts:
            turns = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
            written = model.generate(ids, max_new_tokens=_TOKENS, do_sample=False)[0, ids.shape[1] :]
            ours = tokenizer.decode(written, skip_special_tokens=True).strip()
            command = ["llama-completion", "-m", gguf, "-p", text, "-n", str(_TOKENS), "--temp", "0", "-c", "512"]
            output = subprocess.run(
                [*command, "-no-cnv", "--no-display-prompt"], capture_output=True, text=True, check=True
            )
            theirs = output.stdout.replace("[end of text]", "").strip()
            same += ours == theirs
            print(f"{prompt}\n  transformers: {ours!r}\n  llama.cpp:    {theirs!r}")
    print(f"{same} of {len(prompts)} answers are the same.")
    if same < len(prompts):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
