"""How far a checkpoint on disk is from another model, without holding its experts in memory."""

from collections.abc import Sequence

from moe_ft.anatomy.layers import ModelLike
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.comparison import compare
from moe_ft.evaluation.forgetting import measured_part
from moe_ft.example import Example
from moe_ft.files import PathLike
from moe_ft.loading import base_checkpoint, load_model, load_tokenizer, load_trained
from moe_ft.overlay.config import OverlayConfig


def kl_to_checkpoint(reference: ModelLike, folder: PathLike, examples: Sequence[Example]) -> float:
    base, saved = Runner(reference), Runner(load_model(folder, experts_on_disk=True))
    return compare(base, saved, examples, "Comparing").mean("kl")


def suite_sample(encoder: Encoder, tokens: int) -> list[Example]:
    suite = built_in_suite(encoder)
    return [example for examples in suite.values() for example in measured_part(examples, tokens // len(suite))]


def export_drift(
    run: PathLike, folder: PathLike, base: PathLike | None, tokens: int, trust_remote_code: bool = False
) -> float | None:
    """KL(trained || export) on the built-in suite; None if the run did not train on quantised experts."""
    if not (OverlayConfig.read(run).quantize or base_checkpoint(run, base, trust_remote_code).quantization):
        return None
    sample = suite_sample(Encoder(load_tokenizer(folder, trust_remote_code=trust_remote_code)), tokens)
    return kl_to_checkpoint(load_trained(run, base, trust_remote_code), folder, sample)
