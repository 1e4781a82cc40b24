"""Giving tensors to transformers without letting it map their files, and checking that it used every one of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import UserError
from ..files import find_folder, shard_of_tensor

# Older releases of transformers saved these buffers, which it now computes from the config.
_COMPUTED_BUFFER = re.compile(r"(inv_freq|\.(attn|attention)\.(masked_bias|bias|causal_mask))$")
_OTHER_MODALITY = re.compile(r"(^|\.)(vision|visual|audio|multi_modal|embed_vision|embed_audio)[a-z_]*\.")
_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|blk)\.(\d+)\.")


class LazyTensor(Tensor):
    """A tensor that holds no data, and calls `read` whenever an operation needs its values."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> LazyTensor:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.read = read
        return tensor

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return function(*args, **kwargs)


def read_shards(name: str, file_name: str, read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Find or download the model's file of that name, or else the shards in its index, and join what `read` gives."""
    index = f"{file_name}.index.json"
    folder = find_folder(name, [file_name, index])
    if (folder / file_name).is_file():
        return read(folder / file_name)
    shards, joined = sorted(set(shard_of_tensor(folder, index).values())), dict[str, Any]()
    folder = find_folder(name, shards) if shards else folder
    for shard in shards:
        tensors = read(folder / shard)
        if twice := joined.keys() & tensors.keys():
            raise UserError(
                f"{name} has tensor {min(twice)} both in {shard} and in another shard. Its shards may come from "
                "different saves. Copy or download it again, into an empty folder."
            )
        joined |= tensors
    return joined


def takes_no_part(tensor_name: str, config: Any) -> bool:
    """Return whether a model generates the same text without this tensor, so that it may stay unused.

    That holds for computed buffers, for the encoders of images and sound, and for multi-token prediction layers.
    """
    text = config.get_text_config()
    if _COMPUTED_BUFFER.search(tensor_name) or not {"mtp", "mtp_layers", "nextn"}.isdisjoint(tensor_name.split(".")):
        return True
    if text is not config and _OTHER_MODALITY.search(tensor_name):
        return True
    layer, predictors = _LAYER_NUMBER.search(tensor_name), getattr(text, "num_nextn_predict_layers", None) or 0
    return bool(layer and predictors) and 0 <= int(layer[1]) - text.num_hidden_layers < predictors  # type: ignore[index]


def without_mtp_layer(state_dict: dict[str, Tensor], skeleton: Any) -> dict[str, Tensor]:
    """Drop an MTP layer that is numbered like the model's own, which transformers would report as unexpected."""
    text = skeleton.config.get_text_config()
    if not getattr(text, "num_nextn_predict_layers", None):
        return state_dict
    prefix = f"model.layers.{text.num_hidden_layers}."
    is_used = any(name.startswith(prefix) for name in skeleton.state_dict())
    return {name: tensor for name, tensor in state_dict.items() if is_used or not name.startswith(prefix)}


def check_all_used(name: str, config: Any, missing: Collection[str], unused: Collection[str]) -> None:
    """Refuse a model of which transformers would leave a tensor random, or would drop one."""
    if unexplained := sorted(key for key in unused if not takes_no_part(key, config)):
        others = f" and {len(unexplained) - 1} more" if len(unexplained) > 1 else ""
        raise UserError(
            f"{name} has tensor {unexplained[0]}{others}, which its config does not account for. Restore the config "
            "that it was saved with, or save the plain model again with save_pretrained()."
        )
    if missing:
        raise UserError(f"{name} lacks tensor {min(missing)}. Copy or download it again.")


def without_values(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in state_dict.items()}
