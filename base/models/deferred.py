"""Letting transformers load a model without reading its layers' matrices, so that they can be read a layer at a time.

transformers still renames, stacks and joins the tensors by its own rules. Those operations are only recorded, and run
when a layer is read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .architecture import decoder_layers, is_vocabulary_layer, text_decoder
from .state_dicts import LazyTensor


class DeferredTensor(LazyTensor):
    """A tensor without data. An operation that involves no other kind of tensor gives deferred tensors again."""

    def __getitem__(self, index: Any) -> Tensor:
        return self if index is Ellipsis else Tensor.__getitem__(self, index)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        run = functools.partial(LazyTensor.__torch_dispatch__, function, types, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if function._schema.is_mutable and isinstance(args[0], cls):  # it has to hold its values from now on
            args[0].read = functools.cache(args[0].read)
            run()
            return args[0]
        if not all(isinstance(each, cls) for each in tensors) or torch.Tag.data_dependent_output in function.tags:
            return run()
        meta_args, meta_kwargs = tree_map_only(cls, _on_meta, (args, kwargs))
        try:
            results = function(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except RuntimeError:  # the result's shape depends on the values, or else the error will come again
            return run()
        if isinstance(results, Tensor):
            return _deferred(results, run)
        return [_deferred(result, lambda at=at: run()[at]) for at, result in enumerate(results)]  # type: ignore[misc]


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _deferred(like: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    return DeferredTensor(like.shape, like.dtype, lambda: compute().contiguous())  # as its own strides say


def defer_matrices(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make the lazy matrices of a checkpoint deferred, except for the embedding and the output layer."""
    return state_dict | {
        key: _deferred(tensor, tensor.read)
        for key, tensor in state_dict.items()
        if isinstance(tensor, LazyTensor) and tensor.ndim > 1 and not is_vocabulary_layer(key)
    }


class UnreadLayers:
    """The matrices of a model's layers that are still on disk. Until one is read, it is zeros that take no memory."""

    def __init__(self, model: Any) -> None:
        """Replace the deferred tensors of the model's text decoder. Those outside its layers are read at once."""
        decoder = text_decoder(model)
        self._readers: dict[Tensor, Callable[[], Tensor]] = {}
        stand_ins: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
        for module in (*decoder.modules(), *model.get_output_embeddings().modules()):
            for name, tensor in _tensors_of(module, recurse=False).items():
                if isinstance(tensor, DeferredTensor):
                    setattr(module, name, stand_ins.setdefault(tensor, _zeros_in_place_of(tensor)))
                    self._readers[stand_ins[tensor]] = tensor.read
        in_layers = set(_tensors_of(decoder_layers(decoder) or nn.ModuleList()).values())
        for tensor in self._readers.keys() - in_layers:
            tensor.data = self._readers.pop(tensor)()

    def read(self, layer: nn.Module) -> None:
        for tensor in self._readers.keys() & _tensors_of(layer).values():
            tensor.data = self._readers.pop(tensor)()


def _tensors_of(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)])


def _zeros_in_place_of(tensor: Tensor) -> Tensor:
    zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return nn.Parameter(zeros, requires_grad=False) if isinstance(tensor, nn.Parameter) else zeros
