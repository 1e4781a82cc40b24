"""What can be done with a quantized checkpoint. fp8_checkpoint.py reads the one kind that stays quantized."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import UnavailableError, first_line


def quantization_settings(config: Any) -> dict[str, Any]:
    """Its quantization_config; empty if it has none."""
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return dict(found or {})


def format_name(settings: Mapping[str, Any]) -> str:
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method"))


def _dequantizing_config(settings: Mapping[str, Any]) -> Any:
    """The format's config class, if it has transformers dequantize while it loads."""
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(settings.get("quant_method", ""))
    return kind if kind is not None and "dequantize" in inspect.signature(kind).parameters else None


def can_dequantize(settings: Mapping[str, Any]) -> bool:
    """Whether transformers can make a plain model of it: while loading, or, with bitsandbytes, afterwards."""
    return format_name(settings) == "bitsandbytes" or _dequantizing_config(settings) is not None


def dequantizing_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For `from_pretrained`."""
    kind = _dequantizing_config(settings)
    try:
        return {"quantization_config": kind.from_dict({**settings, "dequantize": True})} if kind else {}
    except ImportError as error:
        raise UnavailableError(f"{format_name(settings)} weights need a package: {first_line(error)}") from error


def finish_dequantizing(model: Any, settings: Mapping[str, Any], dtype: torch.dtype) -> Any:
    if format_name(settings) == "bitsandbytes":
        model = model.dequantize()
    for parameter in model.parameters():  # some formats come out in bfloat16, whatever was asked for
        if parameter.is_floating_point() and parameter.itemsize < dtype.itemsize:
            parameter.data = parameter.data.to(dtype)
    return model
