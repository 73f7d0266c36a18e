"""The primitive under the experts function: products of sorted token rows with their experts' matrices.

A *slot* is one token's pick of one expert, and a *tile* is a run of slots sorted by expert. There are three kinds:

- `ExpertTile` is one expert's rows, which stay in a CPU's cache from gather to combine. It is the plain path.
- `KernelTile` holds every expert, and runs Triton kernels that gather, dequantise and add LoRA as they multiply.
- `GroupedTile` holds every expert too, and runs torch's grouped product where Triton does not work.
"""

from moe_ft.engine.tiles.base import Projection, Stack, Tile
from moe_ft.engine.tiles.by_expert import ExpertTile
from moe_ft.engine.tiles.grouped import GroupedTile, KernelTile

__all__ = ["ExpertTile", "GroupedTile", "KernelTile", "Projection", "Stack", "Tile"]
