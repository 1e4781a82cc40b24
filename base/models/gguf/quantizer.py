"""Letting transformers load a GGUF model from its stand-in file, with the bytes of each tensor read by us.

transformers still unpacks, renames and reorders the tensors by its own code, so its model remains an independent check
of the engine's. Importing this module imports much of transformers.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from transformers import GgufConfig
from transformers import modeling_gguf_pytorch_utils as older_loader
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.quantizer_gguf import GgufHfQuantizer

from .file import GgufFile, StoredTensor

_METHOD = "drafthead_gguf"


@dataclass
class Reading:
    """One load of a file. `unused` stays None until transformers has asked for the tensors."""

    file: GgufFile
    unused: list[str] | None = None

    def quantization_config(self) -> Any:
        """Return the config that makes `from_pretrained` take its tensors from this file."""
        _register()
        config = GgufConfig(dequantize=True)
        config.quant_method, config.reading = _METHOD, self
        return config


class _Bytes:
    """A tensor's bytes, which are read when NumPy asks for them."""

    def __init__(self, tensor: StoredTensor) -> None:
        self.tensor = tensor

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.tensor.raw().numpy().ravel()


class _Quantizer(GgufHfQuantizer):
    def __init__(self, quantization_config: Any, **options: Any) -> None:
        self._reading: Reading = vars(quantization_config).pop("reading")
        quantization_config.quant_method = GgufConfig().quant_method
        super().__init__(quantization_config, **options)

    def get_state_dict(self, checkpoint_file: str, model: Any) -> dict[str, Any]:
        tensors, unused = self._reading.file.tensors, list[str]()
        self._reading.unused = unused
        if self.supported:  # transformers' newer loader reads each tensor when it needs it, and reports unused ones
            lazy = super().get_state_dict(checkpoint_file, model)
            return {name: type(each)(_Bytes(tensors[name]), each.ggml_type, each.shape) for name, each in lazy.items()}
        parsed = older_loader.load_gguf_checkpoint(checkpoint_file) | {"tensors": {}}
        kind = older_loader.TENSOR_PROCESSORS.get(self._reading.file.architecture, older_loader.TensorProcessor)
        processor = kind(config=parsed["config"])
        names = older_loader.get_gguf_hf_weights_map(model, processor)
        for tensor in tensors.values():
            raw = tensor.raw().numpy().reshape(*tensor.shape[:-1], -1)
            values = gguf.dequantize(raw, gguf.GGMLQuantizationType[tensor.type])
            done = processor.process(
                weights=values, name=tensor.name, tensor_key_mapping=names, parsed_parameters=parsed
            )
            if done.name in names:
                parsed["tensors"][names[done.name]] = torch.from_numpy(np.ascontiguousarray(done.weights)).to(
                    self.dtype
                )
            elif done.name is not None:  # a processor gives no name to a tensor that it has stored itself
                unused.append(tensor.name)
        return parsed["tensors"]


@functools.cache
def _register() -> None:
    register_quantizer(_METHOD)(_Quantizer)
