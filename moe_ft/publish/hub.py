"""Publishing to the Hub. Only what is written into a fresh staging folder can be uploaded."""

import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from moe_ft.errors import UserError, first_line
from moe_ft.files import PathLike, write_json
from moe_ft.model.loading import base_checkpoint
from moe_ft.model.overlay_config import CONFIG_FILE, WEIGHTS_FILE, OverlayConfig
from moe_ft.publish.card import public_base_id, write_card
from moe_ft.publish.export import export

T = TypeVar("T")
_WAITS = (1, 4, 16)  # seconds before each further try, when the Hub is busy
# Leftovers of another format or shard count would be loaded in place of the new files.
_REPLACED = ["model*.safetensors", "model.safetensors.index.json", "config.json", CONFIG_FILE, WEIGHTS_FILE]


def _request(what: str, call: Callable[[], T]) -> T:
    for wait in (*_WAITS, None):
        try:
            return call()
        except Exception as error:  # the client raises its transport's errors as well as its own
            status = getattr(
                getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", 0
            )
            if wait is None or not (status == 429 or status >= 500):
                advice = (
                    " Log in with `hf auth login`, using a token that may write there." if status in (401, 403) else ""
                )
                raise UserError(f"{what}: {first_line(error)}{advice}") from error
            time.sleep(wait)
    raise AssertionError("unreachable")


def check_access(repo_id: str, token: str | None = None) -> str:
    """The full repository name, if this token can create it. Nothing is created."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UserError(f"{repo_id!r} is not a repository name: {first_line(error)}") from error
    if not (token or get_token()):
        raise UserError("Pushing needs a Hub token. Log in with `hf auth login`, or set HF_TOKEN.")
    account = _request("The Hub did not accept the token", lambda: HfApi().whoami(token))
    owner, _, name = repo_id.rpartition("/")
    owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", ()))]
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("This Hub token can only read. Use one with write access.")
    if owner and owner.lower() not in map(str.lower, owners):
        raise UserError(f"This Hub token cannot write to {owner}; it belongs to {', '.join(owners)}.")
    return f"{owner or account['name']}/{name}"


def push(
    run: PathLike,
    repo_id: str,
    format: str = "merged",
    private: bool = True,
    token: str | None = None,
    base: PathLike | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Upload a run in one commit, and return the repository's URL."""
    config = OverlayConfig.read(run)
    repo_id, api = check_access(repo_id, token), HfApi(token=token)
    # Beside the run, since the system's temporary folder is often too small for a model.
    with tempfile.TemporaryDirectory(dir=run, prefix=".push-") as staging:
        folder = Path(staging, "upload")
        if format == "overlay":
            folder.mkdir()
            shutil.copyfile(Path(run, WEIGHTS_FILE), folder / WEIGHTS_FILE)
            write_json(folder / CONFIG_FILE, replace(config, base_model=public_base_id(config) or "").to_dict())
            base_folder = base_checkpoint(run, base, trust_remote_code).folder if base or config.base_model else None
            write_card(Path(run), folder, format, base_folder, repo_id)
        else:
            export(run, folder, format, base, trust_remote_code=trust_remote_code, repo_id=repo_id)
        failed = f"The upload failed; the run is safe, and `moe-ft push` can try again. {repo_id}"
        url = _request(failed, lambda: api.create_repo(repo_id, private=private, exist_ok=True))
        _request(failed, lambda: _commit(api, repo_id, folder, f"Upload the {format} model"))
    return str(url)


def _commit(api: HfApi, repo_id: str, folder: Path, message: str) -> None:
    """Unlike `upload_folder`, which may spread a model over commits, this shows it whole or not at all."""
    names = sorted(file.name for file in folder.iterdir())
    outdated = [
        name for name in api.list_repo_files(repo_id) if name not in names and any(fnmatch(name, p) for p in _REPLACED)
    ]
    operations: list[Any] = [CommitOperationAdd(name, folder / name) for name in names]
    api.create_commit(repo_id, operations + [CommitOperationDelete(name) for name in outdated], commit_message=message)


def fetch_overlay(source: PathLike) -> Path:
    if Path(source).is_dir():
        return Path(source)
    what = f"{source} is neither a run folder nor an overlay on the Hub"
    return Path(_request(what, lambda: snapshot_download(str(source), allow_patterns=[CONFIG_FILE, WEIGHTS_FILE])))
