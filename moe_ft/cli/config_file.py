"""A YAML file as flags. Values stay the text that was written: to YAML itself, `no` is false and `1:3` is 63."""

import json
from pathlib import Path

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from moe_ft.errors import UserError

# Only a file that lists every setting, as a run's run.yaml does, has all of these.
_KEYS_OF_A_RECORD = {"accelerator_config", "hub_format", "skip_memory_metrics", "warm_up_tokens"}
_OTHER_NAMES = {
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}


class ConfigFile:
    """The settings in the file at `path`, less those that flags in `overridden` replace."""

    def __init__(self, path: str, overridden: list[str]) -> None:
        self.path = path
        settings = self._read()
        if "config" in settings:
            raise UserError(f"{path} sets `config`, but one file cannot include another.")
        flags = [word.removeprefix("--").partition("=")[0] for word in overridden if word.startswith("--")]
        replaced = {_OTHER_NAMES.get(flag, flag) for flag in flags}
        if "num_train_epochs" in replaced:
            replaced.add("max_steps")  # which would override the epochs that were asked for
        self.settings = {name: node for name, node in settings.items() if _OTHER_NAMES.get(name, name) not in replaced}
        self.recorded_flags = frozenset(self.settings if settings.keys() >= _KEYS_OF_A_RECORD else ())

    def words(self) -> list[str]:
        """Arguments for the parser, so that the file gets the checks that flags get."""
        return [word for name, node in self.settings.items() for word in self._flag(name, node)]

    def _read(self) -> dict[str, Node]:
        try:
            loader = yaml.SafeLoader(Path(self.path).read_text(encoding="utf-8-sig"))
            root = loader.get_single_node()
            if isinstance(root, MappingNode):
                loader.flatten_mapping(root)  # resolves `<<`
        except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {self.path}: {' '.join(str(error).split())}") from error
        if root is None:
            return {}
        if not isinstance(root, MappingNode):
            raise UserError(f"{self.path} must hold one `name: value` line for each setting.")
        return {self._text("a name", key).replace("-", "_"): value for key, value in root.value}

    def _flag(self, name: str, node: Node) -> list[str]:
        if _is_null(node) or not node.value:
            return []
        if isinstance(node, ScalarNode):
            return [f"--{name}={self._text(name, node)}"]
        if isinstance(node, SequenceNode):
            entries = self._expert_entries(node) if name == "experts" else [self._text(name, n) for n in node.value]
            return [f"--{name}", *entries]
        if name == "original_data":
            return [f"--{name}", *(f"{self._text(name, key)}={self._text(name, file)}" for key, file in node.value)]
        return [f"--{name}={json.dumps(_json_value(node))}"]

    def _text(self, name: str, node: Node) -> str:
        if not isinstance(node, ScalarNode):
            line = node.start_mark.line + 1
            raise UserError(f"{self.path}, line {line}: {name} holds a list or a mapping where text belongs. Quote it.")
        is_float = node.tag.endswith(":float")
        return node.value.replace(".inf", "inf") if is_float else node.value

    def _expert_entries(self, node: SequenceNode) -> list[str]:
        """YAML splits `[1:3,5]` at the comma, which would train expert 5 in every layer."""
        entries: list[str] = []
        after_comma = None
        for item in node.value:
            text = self._text("experts", item)
            if item.start_mark.index == after_comma and ":" not in text:
                entries[-1] += f",{text}"
            else:
                entries.append(text)
            after_comma = item.end_mark.index + 1 if item.style is None else None
        return entries


def _is_null(node: Node) -> bool:
    return node.tag.endswith(":null")


def _json_value(node: Node) -> object:
    """Inside a mapping no flag gives the type, so JSON's rules do: `1e-5` is a number, and `no` is text."""
    if isinstance(node, MappingNode):
        return {str(key.value): _json_value(value) for key, value in node.value}
    if isinstance(node, SequenceNode):
        return [_json_value(item) for item in node.value]
    if _is_null(node):
        return None
    if node.style is not None:
        return node.value
    try:
        return json.loads(node.value)
    except ValueError:
        return node.value
