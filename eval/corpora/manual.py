"""Natural prose: five pages of moe_ft's first manual, from git. The pages and the questions are model-written."""

import subprocess
from pathlib import Path

from eval.corpora import Corpus, Question

_RELEASE = "45b2a23"
_QUESTIONS = {
    "training": [
        ("What return code does moe-ft give after a user error?", r"\b2\b"),
        ("How many kinds of model are in moe_ft's test suite?", r"\b63\b"),
        ("Which file format does moe_ft demand of model weights?", "safetensors"),
        ("What is moe_ft's name for the set of tensors that gets trained?", "overlay"),
        ("What learning rate does moe_ft use for full fine-tuning?", "2e-0?5"),
        ("Which moe_ft option lets the existing routers learn?", "router train"),
        ("Which moe-ft command estimates memory without loading weights?", r"\bplan\b"),
        ("Which two quantisation schemes can moe_ft apply to experts?", "(?s)int8.*nf4|nf4.*int8"),
        ("In which file does a moe_ft run store its settings?", r"run\.yaml"),
        ("Which directory of a moe_ft run never leaves the machine?", "private"),
        ("How do I continue an interrupted moe-ft job?", "resume_from_checkpoint"),
        ("Which exception class does moe_ft throw on bad input?", "UserError"),
        ("Which moe_ft option distributes experts across GPUs?", "ep_size"),
        ("Which licence is moe_ft released under?", None),
        ("How many people maintain moe_ft?", None),
        ("Which version of CUDA does moe_ft need?", None),
    ],
    "retention": [
        ("How do I disable retention in moe_ft?", "replay none"),
        ("What fraction of a run's size does moe_ft generate as replay?", r"\b4 ?(%|percent)"),
        ("Which environment variable moves moe_ft's replay cache?", "MOE_FT_CACHE"),
        ("How long a token overlap with evaluation data gets a replay sample removed?", r"\b13\b"),
        ("How strong is moe_ft's anchor unless I change it?", r"\b(4|four)\b"),
        ("What beta1 does moe_ft's optimiser use with retention?", r"0\.6"),
        ("Below what win share is a layer's plug-in expert left asleep?", r"\b5 ?(%|percent)"),
        ("What is the memory cap on each type of recorded activation in moe_ft?", "1 ?GiB"),
        ("How many layers does moe_ft's auto method probe?", r"\b(4|four)\b"),
        ("How often is KL checked during a run with a forgetting budget?", r"\b(12|twelve)\b"),
        ("Which recipe shrinks the expert count again between domains?", "lifelong"),
        ("At what temperature does moe_ft sample its replay?", None),
        ("Who invented moe_ft's shield?", None),
    ],
    "publishing": [
        ("How big are the pieces that moe-ft export writes?", "1 ?GiB"),
        ("Can other people see a repository that moe-ft push has just created?", "private"),
        ("Which HTTP status codes make moe_ft retry an upload?", "429"),
        ("What transport do moe_ft's upload tests use?", "LFS"),
        ("Which moe_ft option guarantees an unchanged number of experts?", "keep_expert_count"),
        ("How do I tell moe-ft export that the base model is somewhere else now?", "--base"),
        ("How many seconds does moe_ft wait before it retries an upload?", None),
        ("On which port does moe_ft's test server listen?", None),
    ],
    "evaluation": [
        ("Which moe-ft command plots several runs together?", "compare"),
        ("How many tokens of each domain does moe_ft evaluate at most?", "8,?192"),
        ("How are moe_ft's confidence intervals computed?", "bootstrap"),
        ("How large does moe_ft's HTML report get for a big model?", "3 ?MB"),
        ("Which figure gives the fraction of unchanged next-token predictions?", "top1_agreement"),
        ("Which library runs the benchmarks behind moe_ft's --tasks?", "lm.eval"),
        ("Which font does moe_ft's report use?", None),
        ("How many resamples go into moe_ft's intervals?", None),
    ],
    "data": [],
}


def manual() -> Corpus:
    def page(name: str) -> str:
        command = ["git", "-C", str(Path(__file__).parent), "show", f"{_RELEASE}:docs/{name}.md"]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout

    questions = [Question(text, f"{name}.md", key) for name, own in _QUESTIONS.items() for text, key in own]
    return Corpus({f"{name}.md": page(name) for name in _QUESTIONS}, questions)
