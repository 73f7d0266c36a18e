"""The reference model: the model as it stood when its present trainer first started.

Preference trainers compare with it, and retention holds the model to it. For a new overlay it is the base, and
otherwise a copy of the overlay's tensors, which goes into the trainer's checkpoints.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_ft import ranks
from moe_ft.files import PathLike, atomic
from moe_ft.overlay.hooks import OverlayHooks

REFERENCE_FILE = "reference.safetensors"


class Reference:
    def __init__(self, hooks: OverlayHooks) -> None:
        self._hooks, self._overlay = hooks, hooks.overlay
        self._tensors: dict[str, Tensor] | None = None  # None stands for the base
        self.is_pending = False  # a preference trainer has asked for it, and has not yet looked at it
        # New experts that are only warmed up are part of the reference, but retention holds to the base without them.
        self.anchors_to_base = True

    def take(self, only_warmed_up: bool = False) -> None:
        """Make the model as it is now the reference."""
        overlay = self._overlay
        has_learned = overlay.has_learned("lora_b", "copy", "selected")
        has_experts = overlay.config.warmed_up or overlay.has_learned("plugin")
        self.anchors_to_base = not has_learned and (only_warmed_up or not has_experts)
        needs_copy = not self.anchors_to_base or (has_experts and self.is_pending)
        self._tensors = {key: tensor.clone() for key, tensor in overlay.state_dict().items()} if needs_copy else None
        self.is_pending = False

    def forget(self) -> None:
        """For when the overlay's pieces change."""
        self.is_pending = self.is_pending or self._tensors is not None
        self._tensors, self.anchors_to_base = None, True

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.is_pending:
            self.take()
        with self._hooks.switched("off") if self._tensors is None else self._overlay.replaced_by(self._tensors):
            yield

    def as_teacher(self) -> AbstractContextManager[None]:
        return self._hooks.switched("off") if self.anchors_to_base else self.active()

    def origins(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor of the update, with the whole value at which the model is the teacher again."""
        if self.anchors_to_base or self._tensors is None:
            return self._overlay.starting_values("lora_b", "copy", "selected", "plugin")
        own = dict(self._overlay.named_parameters())
        return ((own[key], ranks.whole(tensor)) for key, tensor in self._tensors.items())

    def save(self, folder: PathLike) -> None:
        if self._tensors is None:
            return
        whole = {key: ranks.whole(tensor).cpu() for key, tensor in self._tensors.items()}
        if ranks.rank() == 0:
            with atomic(Path(folder, REFERENCE_FILE)) as staged:
                save_file(whole, staged, {"anchors_to_base": str(self.anchors_to_base)})

    def load(self, checkpoint: PathLike) -> None:
        """Take up the reference of the trainer that saved this checkpoint."""
        self._tensors, self.anchors_to_base, self.is_pending = None, True, False
        if not Path(checkpoint, REFERENCE_FILE).exists():
            return
        self._tensors = {key: tensor.clone() for key, tensor in self._overlay.state_dict().items()}
        with safe_open(Path(checkpoint, REFERENCE_FILE), "pt") as saved:
            self.anchors_to_base = saved.metadata()["anchors_to_base"] == "True"
            for key, tensor in self._tensors.items():
                ranks.assign(tensor, saved.get_tensor(key))
