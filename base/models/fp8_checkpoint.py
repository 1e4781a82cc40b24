"""Checkpoints whose matrices are stored in FP8, with a scale for each tensor, row or block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..files import open_safetensors, read_tensor
from .eight_bit import EightBit

# Activations and the KV cache are never rounded here, so their scales are of no use.
_UNUSED = (
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "q_scale",
    "zero_point",
)
SMALLEST_GROUP = 16  # the kernels take groups of inputs that are multiples of this


def is_fp8(settings: Mapping[str, Any]) -> bool:
    """`settings` is a quantization_config."""
    if settings.get("quant_method") == "compressed-tensors":
        schemes = _schemes(settings)
        return bool(schemes) and all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in schemes)
    return settings.get("quant_method") in ("fp8", "fbgemm_fp8")


def _schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _block_size(settings: Mapping[str, Any]) -> tuple[int, int]:
    for scheme in _schemes(settings):
        if block := scheme.get("block_structure") or (scheme.get("group_size") and (1, scheme["group_size"])):
            return block[0], block[1]
    rows, columns = settings.get("weight_block_size") or (128, 128)
    return rows, columns


class Fp8Checkpoint:
    def __init__(self, name: str, file_of_tensor: Mapping[str, Path], settings: Mapping[str, Any]) -> None:
        self.name, self._file_of_tensor, self._block = name, file_of_tensor, _block_size(settings)
        self._files = {path: open_safetensors(path) for path in set(file_of_tensor.values())}
        narrow = (key for key in file_of_tensor if self._slice(key).get_dtype() == "F8_E4M3")
        self._scale_of = {key: self._find_scale(key) for key in narrow}

    def _slice(self, key: str) -> Any:
        return self._files[self._file_of_tensor[key]].get_slice(key)

    def _find_scale(self, key: str) -> str:
        for scale in (f"{key}_scale_inv", f"{key}_scale"):  # both multiply, whatever the first one's name says
            if scale in self._file_of_tensor:
                return scale
        raise UserError(f"{self.name} lacks the scale of its FP8 tensor {key}. Copy or download it again.")

    def weights(self, dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
        """A loader for each tensor of the unquantized model."""

        def read(key: str) -> Tensor:
            if key not in self._scale_of:
                return read_tensor(self._file_of_tensor[key], key)
            return self._stored(key, dtype).widen().view(self._slice(key).get_shape())

        scales = set(self._scale_of.values())
        keys = (key for key in self._file_of_tensor if key not in scales and not key.endswith(_UNUSED))
        return {key: partial(read, key) for key in keys}

    def _stored(self, key: str, dtype: torch.dtype) -> EightBit:
        """As one matrix, even if it is a stack of experts."""
        values, grid = (read_tensor(self._file_of_tensor[name], name) for name in (key, self._scale_of[key]))
        grid = (grid - 127.0).exp2() if grid.dtype == torch.uint8 else grid.float()  # bytes are exponents
        *stack, outputs, inputs = values.shape
        if grid.ndim < values.ndim:  # one scale for each matrix, or for each row
            grid = grid.view(*stack, -1, 1)
        spans = []
        for size, count, block in zip((outputs, inputs), grid.shape[-2:], self._block):
            spans.append(1 if count == size else size if count == 1 else block)
            if -(-size // spans[-1]) != count:
                raise UserError(
                    f"the scales of {key} in {self.name} have shape {list(grid.shape)}, which blocks of "
                    f"{list(self._block)} do not explain. Restore quantization_config in its config.json."
                )
        by_row = grid.repeat_interleave(spans[0], -2)[..., :outputs, :]
        return EightBit(values.view(-1, inputs), by_row.flatten(0, -2), spans[1], dtype)

    @cached_property
    def _keys_by_signs(self) -> dict[bytes, list[str]]:
        found = defaultdict(list)
        for key in self._scale_of:
            first = self._slice(key)[:1]
            found[_signs(first.reshape(-1, first.shape[-1])[0])].append(key)
        return found

    def recognise(self, weight: Tensor) -> EightBit | None:
        """`weight` as it is stored, if it is made of whole FP8 tensors that the kernels can take.

        On loading, tensors are renamed, joined and stacked by each family's own rules, so they are told by their
        content: the signs of a row name the tensor that may start there, and a comparison settles it.
        """
        rows, parts, done = weight.flatten(0, -2), [], 0
        while done < len(rows):
            stored = (self._stored(key, weight.dtype) for key in self._keys_by_signs.get(_signs(rows[done]), ()))
            candidates = (each.to(weight.device) for each in stored)
            part = next((each for each in candidates if each.widen().equal(rows[done : done + each.shape[0]])), None)
            if part is None:
                return None
            parts.append(part)
            done += part.shape[0]
        group, inputs = parts[0].group, rows.shape[1]
        if any(part.group != group for part in parts) or (group < inputs and group % SMALLEST_GROUP):
            return None
        return EightBit.join(parts, weight.shape)


def _signs(row: Tensor) -> bytes:
    return row.cpu().float().signbit().numpy().tobytes()
