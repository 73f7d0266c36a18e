"""What the files in a run folder are called."""

import re
from pathlib import Path

from moe_ft.overlay.config import CONFIG_FILE, WEIGHTS_FILE

SETTINGS_FILE = "run.yaml"
REPORT_DATA, REPORT_PAGE = "report.json", "report.html"
NOTES_FILE, DOMAINS_FILE = "private/notes.json", "private/domains.json"
STUDY_FILE = "private/study.jsonl"
BASE_FOLDER, WARM_UP_FOLDER = "base", "warm_up"


def overlay_files(subfolder: str = "") -> list[str]:
    return [Path(subfolder, name).as_posix() for name in (CONFIG_FILE, WEIGHTS_FILE)]


def checkpoint_step(name: str) -> int | None:
    match = re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


def optimizer_file(rank: int, sharded: bool) -> str:
    return f"optimizer_{rank}.pt" if sharded else "optimizer.pt"
