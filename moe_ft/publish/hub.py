"""Publishing to the Hub. Only what is written into a fresh staging folder can be uploaded."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers.trainer import TRAINER_STATE_NAME

from moe_ft.errors import UserError, first_line
from moe_ft.files import PathLike, files_under, write_json
from moe_ft.loading import base_checkpoint
from moe_ft.overlay.config import CONFIG_FILE, WEIGHTS_FILE, OverlayConfig
from moe_ft.progress import say
from moe_ft.publish.card import public_base_id, write_card
from moe_ft.publish.export import export
from moe_ft.publish.layout import CHECKPOINT_FOLDER, belongs_to_a_model

_WAITS = (1, 4, 16)  # seconds before each further try, when the Hub is busy
_NOT_A_BRANCH = re.compile(r"^[0-9a-f]{40}$|[\s~^:?*\[\\]|\.\.|//|^[-/.]|[/.]$")  # a commit, or against git's rules


@dataclass(frozen=True)
class Destination:
    repo_id: str
    revision: str | None = None  # a branch; by default main
    private: bool = True
    token: str | None = field(default=None, repr=False)


def _request[T](what: str, call: Callable[[], T]) -> T:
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


def check_access(destination: Destination) -> Destination:
    """Refuse what a push could not or must not do, and complete the repository's name. Nothing is created."""
    repo_id, revision = _full_name(destination.repo_id, destination.token), destination.revision
    if revision and _NOT_A_BRANCH.search(revision):
        raise UserError(f"The revision to push to must be a branch name, and {revision!r} is not one.")
    api, failed = HfApi(token=destination.token), f"Cannot look up {repo_id}"
    if _request(failed, lambda: api.repo_exists(repo_id)):
        if destination.private and not _request(failed, lambda: api.model_info(repo_id)).private:
            raise UserError(
                f"{repo_id} exists and is public, but this push is private. Choose another name, or ask for a public "
                "push: --public with `push`, --hub_private_repo false with `train`, or private=False."
            )
        if revision and any(tag.name == revision for tag in _request(failed, lambda: api.list_repo_refs(repo_id)).tags):
            raise UserError(f"{revision} is a tag of {repo_id}. The revision to push to must be a branch.")
    return replace(destination, repo_id=repo_id)


def _full_name(repo_id: str, token: str | None) -> str:
    """OWNER/NAME, if this token may write there."""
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
    destination: Destination,
    format: str = "merged",
    base: PathLike | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Upload a run in one commit, and return its URL. A checkpoint's overlay goes beside the model that is there."""
    config = OverlayConfig.read(run)
    destination = check_access(destination)
    repo_id, revision = destination.repo_id, destination.revision
    is_checkpoint = format == "overlay" and Path(run, TRAINER_STATE_NAME).exists()
    # Beside the run, since the system's temporary folder is often too small for a model.
    with tempfile.TemporaryDirectory(dir=run, prefix=".push-") as staging:
        folder = Path(staging, "upload")
        if is_checkpoint:
            _copy_overlay(run, config, folder / CHECKPOINT_FOLDER)
        elif format == "overlay":
            _copy_overlay(run, config, folder)
            checkpoint = base_checkpoint(run, base, trust_remote_code) if base or config.base_model else None
            write_card(Path(run), folder, format, checkpoint, repo_id, revision)
        else:
            export(run, folder, format, base, trust_remote_code=trust_remote_code, repo_id=repo_id, revision=revision)
        message = "Upload a checkpoint" if is_checkpoint else f"Upload the {format} model"
        failed = f"The upload failed; the run is safe, and `moe-ft push` can try again. {repo_id}"
        return _request(failed, lambda: _upload(destination, folder, message, replaces_model=not is_checkpoint))


def _copy_overlay(run: PathLike, config: OverlayConfig, folder: Path) -> None:
    folder.mkdir(parents=True)
    shutil.copyfile(Path(run, WEIGHTS_FILE), folder / WEIGHTS_FILE)
    write_json(folder / CONFIG_FILE, replace(config, base_model=public_base_id(config) or "").to_dict())


def _upload(destination: Destination, folder: Path, message: str, replaces_model: bool) -> str:
    """Unlike `upload_folder`, which may spread a model over commits, this shows it whole or not at all."""
    api, repo_id, revision = HfApi(token=destination.token), destination.repo_id, destination.revision
    url = api.create_repo(repo_id, private=destination.private, exist_ok=True)
    if revision and not api.revision_exists(repo_id, revision):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    names = files_under(folder)
    present = api.list_repo_files(repo_id, revision=revision) if replaces_model else []
    additions = [CommitOperationAdd(name, folder / name) for name in names]
    deletions = [CommitOperationDelete(name) for name in present if name not in names and belongs_to_a_model(name)]
    api.create_commit(repo_id, [*additions, *deletions], commit_message=message, revision=revision)
    return f"{url}/tree/{revision}" if revision else str(url)


def fetch_overlay(source: PathLike, revision: str | None = None) -> Path:
    """A folder as it is; from the Hub, the published overlay or else the latest checkpoint."""
    if Path(source).is_dir():
        return Path(source)

    def download(subfolder: str) -> Path:
        wanted = [Path(subfolder, name).as_posix() for name in (CONFIG_FILE, WEIGHTS_FILE)]
        what = f"{source} is neither a run folder nor an overlay on the Hub"
        snapshot = _request(what, lambda: snapshot_download(str(source), revision=revision, allow_patterns=wanted))
        return Path(snapshot, subfolder)

    published = download("")
    if not (published / CONFIG_FILE).exists() and (download(CHECKPOINT_FOLDER) / CONFIG_FILE).exists():
        say(f"{source} has no finished overlay, so this is its latest checkpoint.")
        return published / CHECKPOINT_FOLDER
    return published
