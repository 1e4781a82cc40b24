"""The kinds of head and of layer. It imports nothing heavy, since recipes are read before torch is loaded."""

from typing import Literal

HeadType = Literal["eagle3", "eagle", "medusa", "dflash", "dspark"]
LayerType = Literal["full_attention", "sliding_attention"]
MAX_BLOCK_SIZE = 64
