"""The formats in which a checkpoint stores its weights, and the interface through which `ModelSource` reads them all.

This file has the formats of safetensors folders. gguf/source.py has that of GGUF files.
"""

from __future__ import annotations

import copy
import hashlib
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
from ..files import TensorOnDisk, read_json
from .architecture import is_vocabulary_layer
from .state_dicts import LazyTensor
from .weights import EIGHT_BIT_FORMATS, EightBit, Part, Quantized, Weight, dequantized, join_rows

logger = logging.getLogger(__name__)
Readers = Mapping[str, Callable[[], Part]]  # for each tensor's name, a function that reads it
Settings = Mapping[str, Any]  # a model's quantization_config
SMALLEST_FP8_GROUP = 16  # the kernels need the inputs that share a scale to be a multiple of this
# The engine never rounds activations or the KV cache, so it has no use for their scales.
ACTIVATION_SCALES = (
    "input_scale", "input_scale_ub", "activation_scale", "output_scale", "k_scale", "v_scale", "kv_scale", "q_scale",
    "prob_scale", "input_zero_point", "k_zero_point", "v_zero_point", "q_zero_point",
)  # fmt: skip
# Model-Optimizer's names for formats with FP8 weights. None means that it quantized only the KV cache.
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", None)
_MODELOPT_FILE = "hf_quant_config.json"


class StoredMatrix(NamedTuple):
    first_row: Tensor  # dequantized
    read: Callable[[], Part]


class StoredWeights:
    """A checkpoint in floating point. Each quantized format is a subclass."""

    can_defer = True  # whether `state_dict` is all that transformers needs, so that it may leave the tensors unread

    def __init__(self, name: str, tensors: Mapping[str, TensorOnDisk], settings: Settings) -> None:
        self.name, self.tensors, self.settings = name, tensors, settings

    def readers(self, dtype: torch.dtype) -> Readers | None:
        """Return a reader for each tensor, by its name in transformers, or None if only transformers can read them."""
        # transformers renames the tensors of some checkpoints, such as one that holds the decoder alone.
        if "model.embed_tokens.weight" not in self.tensors:
            return None
        return self._all_readers(dtype)

    def _all_readers(self, dtype: torch.dtype) -> Readers:
        return {key: tensor.read for key, tensor in self.tensors.items()}

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the tensors to give to `from_pretrained`. Each is read only when it is used."""
        return {key: LazyTensor(each.shape, each.dtype, each.read) for key, each in self.tensors.items()}

    def quantized_matrices(self, dtype: torch.dtype) -> Iterable[StoredMatrix]:
        """List the matrices that may stay quantized."""
        return ()

    def loading_options(self, dtype: torch.dtype, skeleton: Any) -> dict[str, Any]:
        """Return the options with which `from_pretrained` loads the model dequantized."""
        return {}

    def finish_loading(self, model: Any, dtype: torch.dtype) -> Any:
        """Dequantize whatever `from_pretrained` left quantized."""
        return model


def open_stored_weights(name: str, tensors: Mapping[str, TensorOnDisk], settings: Settings) -> StoredWeights:
    kind = Fp8Weights if is_fp8(settings) else ThirdPartyWeights if settings else StoredWeights
    return kind(name, tensors, settings)


class Fp8Weights(StoredWeights):
    """A checkpoint whose matrices are in FP8, with one scale per tensor, row or block."""

    def __init__(self, name: str, tensors: Mapping[str, TensorOnDisk], settings: Settings) -> None:
        super().__init__(name, tensors, settings)
        if not tensors:
            raise UserError(f"{name} is an FP8 checkpoint without model.safetensors. Copy or download it again.")
        self._block = _block_size(name, settings)
        in_fp8 = (key for key, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn)
        self._scale_of = {key: self._find_scale(key) for key in in_fp8 if not key.endswith("zero_point")}

    def _find_scale(self, key: str) -> str:
        # All are multiplied, despite the first one's name. The last is Model-Optimizer's, for a stack of experts.
        for scale in (f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale"):
            if scale in self.tensors:
                return scale
        raise UserError(f"{self.name} lacks the scale of its FP8 tensor {key}. Copy or download it again.")

    def _all_readers(self, dtype: torch.dtype) -> Readers:
        scales = set(self._scale_of.values())
        keys = (key for key in self.tensors if key not in scales and not self._has_no_effect(key))
        return {key: partial(self._read, key, dtype) for key in keys}

    def _has_no_effect(self, key: str) -> bool:
        if key.endswith("weight_zero_point"):
            return not self.tensors[key].read().float().any()
        return key.endswith(ACTIVATION_SCALES)

    def _read(self, key: str, dtype: torch.dtype) -> Part:
        if key not in self._scale_of:
            return self.tensors[key].read()
        matrix, shape = self._read_matrix(key, dtype), self.tensors[key].shape
        return matrix if len(shape) == 2 else dequantized(matrix).view(shape)

    def _read_matrix(self, key: str, dtype: torch.dtype) -> Part:
        """Read an FP8 tensor as one matrix, even if it is a stack. Dequantize it if the kernels cannot run it."""
        values = self.tensors[key].read().flatten(0, -2)
        matrix = EightBit(values, *self._read_scales(key), dtype)
        has_usable_groups = matrix.group == values.shape[1] or matrix.group % SMALLEST_FP8_GROUP == 0
        has_nan = (values.view(torch.uint8) & 127).max() == 127  # which the kernels would read as a number
        return matrix if has_usable_groups and not has_nan and not is_vocabulary_layer(key) else matrix.dequantize()

    def _read_scales(self, key: str) -> tuple[Tensor, int]:
        """Return the tensor's scales as [rows, groups], and the number of inputs per group."""
        grid = self.tensors[self._scale_of[key]].read()
        grid = (grid - 127.0).exp2() if grid.dtype == torch.uint8 else grid.float()  # bytes hold biased exponents
        *stack, outputs, inputs = self.tensors[key].shape
        if grid.numel() == 1:
            grid = grid.view(()).expand(*stack, 1, 1)
        elif grid.ndim < len(stack) + 2:  # there is one scale per matrix, or one per row
            grid = grid.view(*stack, -1, 1)
        elif grid.ndim == len(stack) + 4:  # Model-Optimizer stores [blocks of outputs, 1, blocks of inputs, 1]
            grid = grid.flatten(-4, -3).flatten(-2)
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

    def quantize_like(self, key: str, weight: Tensor) -> dict[str, Tensor]:
        """Return the tensors that store `weight` in place of tensor `key`, with the same dtypes and shapes.

        The stored scales are doubled until the weight fits. That costs FP8 no precision, and keeps powers of two.
        """
        if key not in self._scale_of:
            return {key: weight}
        scales, group = self._read_scales(key)
        scaled = weight.flatten(0, -2) / scales.repeat_interleave(group, 1)[:, : weight.shape[-1]]
        scaled, largest = scaled.nan_to_num(0, 0, 0), EIGHT_BIT_FORMATS["fp8"][1]
        doublings = int((scaled.abs().max() / largest).clamp(min=1).log2().ceil())
        grid = self.tensors[self._scale_of[key]].read()
        grid = grid + doublings if grid.dtype == torch.uint8 else (grid.float() * 2**doublings).to(grid.dtype)
        return {key: (scaled / 2**doublings).to(torch.float8_e4m3fn).view(weight.shape), self._scale_of[key]: grid}

    def quantized_matrices(self, dtype: torch.dtype) -> Iterator[StoredMatrix]:
        for key in self._scale_of:
            scales, group = self._read_scales(key)
            values = self.tensors[key]
            while len(values.shape) > 1:
                values = values[0]
            first_row = EightBit(values.read()[None], scales[:1], group, dtype).dequantize()[0]
            yield StoredMatrix(first_row, partial(self._read_matrix, key, dtype))

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Give the tensors dequantized, since transformers' own FP8 layers need a GPU and round their inputs too."""

        def lazy(key: str, read: Callable[[], Part]) -> Tensor:
            stored = self.tensors[key]
            return LazyTensor(
                stored.shape, dtype if key in self._scale_of else stored.dtype, lambda: dequantized(read())
            )

        return {key: lazy(key, read) for key, read in self._all_readers(dtype).items()}


def is_fp8(settings: Settings) -> bool:
    if settings.get("quant_method") == "compressed-tensors":
        schemes = _weight_schemes(settings)
        return bool(schemes) and all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in schemes)
    if settings.get("quant_method") == "modelopt":
        return settings["quant_algo"] in _MODELOPT_FP8
    return settings.get("quant_method") in ("fp8", "fbgemm_fp8")


def _weight_schemes(settings: Settings) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    return [group["weights"] for group in listed if isinstance(group, dict) and isinstance(group.get("weights"), dict)]


def _block_size(name: str, settings: Settings) -> tuple[int, int]:
    """Return how many outputs and inputs share a scale, if the scales are stored by blocks."""
    block = settings.get("weight_block_size") or ((1, 32) if settings.get("quant_algo") == "MXFP8" else (128, 128))
    for scheme in reversed(_weight_schemes(settings)):
        block = scheme.get("block_structure") or (scheme.get("group_size") and (1, scheme["group_size"])) or block
    match block:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise UserError(f"the quantization_config of {name} has blocks of {block!r}. Give two positive integers there.")


class ThirdPartyWeights(StoredWeights):
    """A checkpoint in any other quantized format. transformers reads it, and dequantizes it if it can."""

    can_defer = False

    def readers(self, dtype: torch.dtype) -> None:
        return None

    def loading_options(self, dtype: torch.dtype, skeleton: Any) -> dict[str, Any]:
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        settings = self.settings
        if format_name(settings) not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING):  # transformers would ignore it
            raise UserError(
                f"{self.name} is quantized with {format_name(settings)}, which transformers cannot load. "
                "Use its 16-bit or FP8 weights, or a GGUF file."
            )
        if can_dequantize(settings):
            logger.warning(
                "note: %s is quantized with %s, and loads dequantized: that takes %.1f GiB.",
                self.name, format_name(settings), skeleton.num_parameters() * dtype.itemsize / 2**30,
            )  # fmt: skip
        config, kind = copy.deepcopy(skeleton.config), _dequantizing_config(settings)
        config.quantization_config = dict(settings)
        try:
            dequantizing = {"quantization_config": kind.from_dict({**settings, "dequantize": True})} if kind else {}
            return {"config": config} | dequantizing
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


def quantization_settings(config: Any, folder: Path | None) -> dict[str, Any]:
    """Return the model's quantization_config, which is empty if the model is not quantized.

    MLX and Model-Optimizer may state their formats elsewhere, and need not name a quant_method. They get one here.
    """
    own = getattr(config, "quantization", None)
    if isinstance(own, dict) and "bits" in own:
        return own | {"quant_method": "MLX"}
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not isinstance(found or {}, dict):
        raise UserError(f"the quantization_config of {config.name_or_path} must be a JSON object, not {found!r:.60}.")
    settings = dict(found or {})
    method = str(settings.get("quant_method") or "").strip().lower()
    is_modelopt = method.startswith("modelopt") or (not method and settings.keys() & {"quant_algo", "quantization"})
    if folder and (is_modelopt or not settings) and not settings.get("quant_algo"):
        with_file = (folder / _MODELOPT_FILE).exists()
        settings, is_modelopt = (read_json(folder / _MODELOPT_FILE), True) if with_file else (settings, is_modelopt)
    if is_modelopt:
        nested = settings.get("quantization")
        algorithm = (nested if isinstance(nested, dict) else settings).get("quant_algo")
        return settings | {"quant_method": "modelopt", "quant_algo": str(algorithm).upper() if algorithm else None}
    if not method and {"bits", "group_size"} <= settings.keys():
        return settings | {"quant_method": "MLX"}
    return settings | {"quant_method": method} if method else settings


def format_name(settings: Settings) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if settings.get("quant_method") == "modelopt":
        return f"Model-Optimizer's {settings['quant_algo'] or 'FP8 KV cache'}"
    return settings.get("quant_method") or "a format whose quantization_config has no quant_method"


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
    return hashlib.sha256((row.float() + 0.0).numpy().tobytes()).digest()  # adding zero turns -0 into 0
