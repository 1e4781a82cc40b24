"""The formats in which a checkpoint stores its weights, and the interface through which `ModelSource` reads them all.

This file has the formats of safetensors folders. gguf/source.py has that of GGUF files.
"""

from __future__ import annotations

import copy
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UnavailableError, UserError, first_line
from ..files import open_safetensors, read_tensor
from .architecture import is_vocabulary_layer
from .weights import EightBit, Part, Quantized, Weight, dequantized, join_rows

logger = logging.getLogger(__name__)
Readers = Mapping[str, Callable[[], Part]]  # for each tensor's name, a function that reads it
Settings = Mapping[str, Any]  # a model's quantization_config
SMALLEST_FP8_GROUP = 16  # the kernels need the inputs that share a scale to be a multiple of this
# The engine never rounds activations or the KV cache to FP8, so it has no use for their scales.
_UNUSED_SUFFIXES = (
    "input_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale", "kv_scale", "q_scale", "zero_point",
)  # fmt: skip


class StoredMatrix(NamedTuple):
    first_row: Tensor  # dequantized
    read: Callable[[], Part]


class StoredWeights:
    """A checkpoint in floating point. Each quantized format is a subclass."""

    def __init__(self, name: str, file_of_tensor: Mapping[str, Path], settings: Settings) -> None:
        self.name, self.file_of_tensor, self.settings = name, file_of_tensor, settings

    def readers(self, dtype: torch.dtype) -> Readers | None:
        """Return a reader for each tensor, by its name in transformers, or None if only transformers can read them."""
        # transformers renames the tensors of some checkpoints, such as one that holds the decoder alone.
        if "model.embed_tokens.weight" not in self.file_of_tensor:
            return None
        return self._all_readers(dtype)

    def _all_readers(self, dtype: torch.dtype) -> Readers:
        return {key: partial(read_tensor, path, key) for key, path in self.file_of_tensor.items()}

    def quantized_matrices(self, dtype: torch.dtype) -> Iterable[StoredMatrix]:
        """List the matrices that may stay quantized."""
        return ()

    def loading_options(self, dtype: torch.dtype, skeleton: Callable[[], Any]) -> dict[str, Any]:
        """Return the options with which `from_pretrained` loads the model dequantized."""
        return {}

    def finish_loading(self, model: Any, dtype: torch.dtype) -> Any:
        """Dequantize whatever `from_pretrained` left quantized."""
        return model


def open_stored_weights(name: str, file_of_tensor: Mapping[str, Path], settings: Settings) -> StoredWeights:
    kind = Fp8Weights if is_fp8(settings) else ThirdPartyWeights if settings else StoredWeights
    return kind(name, file_of_tensor, settings)


class Fp8Weights(StoredWeights):
    """A checkpoint whose matrices are in FP8, with one scale per tensor, row or block."""

    def __init__(self, name: str, file_of_tensor: Mapping[str, Path], settings: Settings) -> None:
        super().__init__(name, file_of_tensor, settings)
        if not file_of_tensor:
            raise UserError(f"{name} is an FP8 checkpoint without model.safetensors. Copy or download it again.")
        self._block = _block_size(settings)
        self._files = {path: open_safetensors(path) for path in set(file_of_tensor.values())}
        in_fp8 = (key for key in file_of_tensor if self._slice(key).get_dtype() == "F8_E4M3")
        self._scale_of = {key: self._find_scale(key) for key in in_fp8}

    def _slice(self, key: str) -> Any:
        return self._files[self.file_of_tensor[key]].get_slice(key)

    def _find_scale(self, key: str) -> str:
        for scale in (f"{key}_scale_inv", f"{key}_scale"):  # both are multiplied, despite the first one's name
            if scale in self.file_of_tensor:
                return scale
        raise UserError(f"{self.name} lacks the scale of its FP8 tensor {key}. Copy or download it again.")

    def _all_readers(self, dtype: torch.dtype) -> Readers:
        scales = set(self._scale_of.values())
        keys = (key for key in self.file_of_tensor if key not in scales and not key.endswith(_UNUSED_SUFFIXES))
        return {key: partial(self._read, key, dtype) for key in keys}

    def _read(self, key: str, dtype: torch.dtype) -> Part:
        if key not in self._scale_of:
            return read_tensor(self.file_of_tensor[key], key)
        matrix, shape = self._read_matrix(key, dtype), self._slice(key).get_shape()
        return matrix if len(shape) == 2 else dequantized(matrix).view(shape)

    def _read_matrix(self, key: str, dtype: torch.dtype) -> Part:
        """Read an FP8 tensor as one matrix, even if it is a stack. Dequantize it if the kernels cannot run it."""
        values = read_tensor(self.file_of_tensor[key], key).flatten(0, -2)
        matrix = EightBit(values, *self._read_scales(key), dtype)
        has_usable_groups = matrix.group == values.shape[1] or matrix.group % SMALLEST_FP8_GROUP == 0
        has_nan = (values.view(torch.uint8) & 127).max() == 127  # which the kernels would read as a number
        return matrix if has_usable_groups and not has_nan and not is_vocabulary_layer(key) else matrix.dequantize()

    def _read_scales(self, key: str) -> tuple[Tensor, int]:
        """Return the tensor's scales as [rows, groups], and the number of inputs per group."""
        grid = read_tensor(self.file_of_tensor[self._scale_of[key]], self._scale_of[key])
        grid = (grid - 127.0).exp2() if grid.dtype == torch.uint8 else grid.float()  # bytes hold biased exponents
        *stack, outputs, inputs = self._slice(key).get_shape()
        if grid.ndim < len(stack) + 2:  # there is one scale per matrix, or one per row
            grid = grid.view(*stack, -1, 1)
        spans = []  # how many outputs, and how many inputs, share a scale
        for size, count, block in zip((outputs, inputs), grid.shape[-2:], self._block):
            spans.append(1 if count == size else size if count == 1 else block)
            if -(-size // spans[-1]) != count:
                raise UserError(
                    f"the scales of {key} in {self.name} have shape {list(grid.shape)}, which blocks of "
                    f"{list(self._block)} do not explain. Restore quantization_config in its config.json."
                )
        per_row = grid.repeat_interleave(spans[0], -2)[..., :outputs, :]
        return per_row.flatten(0, -2), spans[1]

    def quantized_matrices(self, dtype: torch.dtype) -> Iterator[StoredMatrix]:
        for key in self._scale_of:
            scales, group = self._read_scales(key)
            first_row = EightBit(self._slice(key)[:1].flatten(0, -2)[:1], scales[:1], group, dtype).dequantize()[0]
            yield StoredMatrix(first_row, partial(self._read_matrix, key, dtype))

    def loading_options(self, dtype: torch.dtype, skeleton: Callable[[], Any]) -> dict[str, Any]:
        """Pass the tensors dequantized, since transformers' own FP8 layers need a GPU and round their inputs too."""
        tensors = {key: dequantized(read()) for key, read in self._all_readers(dtype).items()}
        return {"config": copy.deepcopy(skeleton().config), "state_dict": tensors}


def is_fp8(settings: Settings) -> bool:
    if settings.get("quant_method") == "compressed-tensors":
        schemes = _weight_schemes(settings)
        return bool(schemes) and all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in schemes)
    return settings.get("quant_method") in ("fp8", "fbgemm_fp8")


def _weight_schemes(settings: Settings) -> list[dict[str, Any]]:
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _block_size(settings: Settings) -> tuple[int, int]:
    for scheme in _weight_schemes(settings):
        if block := scheme.get("block_structure") or (scheme.get("group_size") and (1, scheme["group_size"])):
            return block[0], block[1]
    rows, columns = settings.get("weight_block_size") or (128, 128)
    return rows, columns


class ThirdPartyWeights(StoredWeights):
    """A checkpoint in any other quantized format. transformers reads it, and dequantizes it if it can."""

    def readers(self, dtype: torch.dtype) -> None:
        return None

    def loading_options(self, dtype: torch.dtype, skeleton: Callable[[], Any]) -> dict[str, Any]:
        settings = self.settings
        if can_dequantize(settings):
            logger.warning(
                "note: %s is quantized with %s, and loads dequantized: that takes %.1f GiB.",
                self.name, format_name(settings), skeleton().num_parameters() * dtype.itemsize / 2**30,
            )  # fmt: skip
        kind = _dequantizing_config(settings)
        try:
            return {"quantization_config": kind.from_dict({**settings, "dequantize": True})} if kind else {}
        except ImportError as error:
            raise UnavailableError(f"{format_name(settings)} weights need a package: {first_line(error)}") from error

    def finish_loading(self, model: Any, dtype: torch.dtype) -> Any:
        if not can_dequantize(self.settings):
            return model
        if format_name(self.settings) == "bitsandbytes":
            model = model.dequantize()
        for parameter in model.parameters():  # some formats come out in bfloat16, whatever was asked for
            if parameter.is_floating_point() and parameter.itemsize < dtype.itemsize:
                parameter.data = parameter.data.to(dtype)
        return model


def quantization_settings(config: Any) -> dict[str, Any]:
    """Return the model's quantization_config, which is empty if the model is not quantized."""
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return dict(found or {})


def format_name(settings: Settings) -> str:
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method"))


def _dequantizing_config(settings: Settings) -> Any:
    """Return the format's config class if it can make transformers dequantize while loading, or else None."""
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(settings.get("quant_method", ""))
    return kind if kind is not None and "dequantize" in inspect.signature(kind).parameters else None


def can_dequantize(settings: Settings) -> bool:
    """Return whether transformers can dequantize the model, either while loading or, with bitsandbytes, afterwards."""
    return format_name(settings) == "bitsandbytes" or _dequantizing_config(settings) is not None


class MatrixFinder:
    """Finds the matrices of a loaded transformers model in its checkpoint, so that they can stay quantized.

    Each family renames, joins and reorders tensors by its own rules while it loads, so matrices are recognised by
    their content. A row selects the stored matrices that start with it, and a comparison of all rows confirms a match.
    """

    def __init__(self, matrices: Iterable[StoredMatrix]) -> None:
        self.by_first_row: dict[bytes, list[Callable[[], Part]]] = defaultdict(list)
        for first_row, read in matrices:
            self.by_first_row[_row_key(first_row)].append(read)

    def as_stored(self, weight: Tensor) -> Weight:
        """Return `weight` in its stored schemes, or unchanged unless it consists of whole quantized matrices."""
        if weight.ndim < 2 or not self.by_first_row:
            return weight
        rows, parts, done = weight.flatten(0, -2), [], 0
        while done < len(rows):
            candidates = (read() for read in self.by_first_row.get(_row_key(rows[done]), ()))
            matches = (_in_order_of(rows[done : done + each.shape[0]], each) for each in candidates)
            if (part := next((match for match in matches if match is not None), None)) is None:
                return weight
            parts.append(part)
            done += part.shape[0]
        joined = join_rows(parts)
        if weight.ndim > 2:
            return joined.as_stack(len(weight)) if isinstance(joined, Quantized) else weight
        return weight if isinstance(joined, Tensor) else joined


def _in_order_of(wanted: Tensor, stored: Part) -> Part | None:
    """Return `stored` with its rows in the order of `wanted`, or None if it lacks any of those rows."""
    values = dequantized(stored)
    if values.equal(wanted):
        return stored
    place_of = {_row_key(row): at for at, row in enumerate(values)}
    order = [place_of.get(_row_key(row)) for row in wanted]
    return None if None in order else stored[torch.tensor(order)]


def _row_key(row: Tensor) -> bytes:
    return (row.float() + 0.0).numpy().tobytes()  # adding zero turns -0 into 0
