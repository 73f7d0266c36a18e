"""Which files of a Hub repository make up its model."""

import re

from moe_ft.publish.card import PLOT_FILE

# At the top of a repository, an adapter config would be loaded in place of the merged model.
CHECKPOINT_FOLDER = "moe_ft-checkpoint"
# Exact names that loaders look for, so that a user's `model_old.safetensors` or `tokenizer_notes.json` is not one.
_MODEL_FILES = (
    r"(model|consolidated)(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"(config|params|generation_config|(video_)?(pre)?processor_config)\.json",
    rf"({CHECKPOINT_FOLDER}/)?adapter_(config\.json|model\.safetensors|model\.bin)",
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json",
    r"(tokenizer|spiece|tiktoken)\.model|(vocab|merges)\.txt",
    r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja",
    re.escape(PLOT_FILE),
)


def belongs_to_a_model(name: str) -> bool:
    """Left over from an earlier upload, such a file would be read along with the new ones, or in their place."""
    return any(re.fullmatch(pattern, name) for pattern in _MODEL_FILES)
