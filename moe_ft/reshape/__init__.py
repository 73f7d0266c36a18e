"""Turns a checkpoint into a stock checkpoint with other experts.

Each function takes a Hub id or folder, a new folder, and `data` (a source or a tuple of them), and returns its figures.
"""

from moe_ft.reshape.merging import merge, prune
from moe_ft.reshape.placing import place
from moe_ft.reshape.sharing import share
from moe_ft.reshape.splitting import split
from moe_ft.reshape.upcycling import upcycle

__all__ = ["merge", "place", "prune", "share", "split", "upcycle"]
