"""Finding the parts of any transformers language model, by their structure and not by their family's names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

FINAL = -1  # the tap for the target's last hidden state, after its final norm
VOCABULARY_LAYERS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings"}


def is_vocabulary_layer(tensor_name: str) -> bool:
    """Return whether the tensor belongs to the embedding or the output layer."""
    return not VOCABULARY_LAYERS.isdisjoint(tensor_name.split("."))


def auto_class(config: Any) -> Any:
    """Some multimodal checkpoints are not listed as causal language models, although they hold one."""
    import transformers as hf

    is_multimodal = config.get_text_config() is not config and type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    return hf.AutoModelForImageTextToText if is_multimodal and not has_own_code else hf.AutoModelForCausalLM


def first_layer_config(config: Any) -> Any:
    """Where sizes differ by layer, transformers refuses to give one for the whole model."""
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def text_decoder(model: Any) -> Any:
    """The module from token ids to the final hidden state, with no vision tower and no output layer.

    It is the innermost model that holds the embedding. `get_decoder` gives the whole model for some families.
    """
    from transformers import PreTrainedModel

    embedding = model.get_input_embeddings()
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next((inner for inner in models[::-1] if embedding in inner.modules()), model)


def decoder_layers(decoder: Any) -> nn.ModuleList | None:
    count = getattr(decoder.config, "num_hidden_layers", None)
    lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
    return next((found for found in lists if len(found) == count), None)


def is_experts(module: nn.Module) -> bool:
    """Whether it holds stacked experts, and runs them through transformers' `ExpertsInterface`."""
    return hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def expert_projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class Matrix(NamedTuple):
    parameter: Tensor
    is_transposed: bool

    @property
    def weight(self) -> Tensor:
        """A view as [outputs, inputs], or as [experts, outputs, inputs]."""
        return self.parameter.data.mT if self.is_transposed else self.parameter.data


def matrices(decoder: nn.Module) -> Iterator[Matrix]:
    """The weights of its linear layers and experts."""
    from transformers.pytorch_utils import Conv1D

    module: Any
    for module in decoder.modules():
        if isinstance(module, nn.Linear | Conv1D):
            yield Matrix(module.weight, isinstance(module, Conv1D))
        elif is_experts(module):
            yield from (Matrix(getattr(module, name), module.is_transposed) for name in expert_projections(module))


@torch.no_grad()
def run_for_features(model: Any, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """For `tokens` [B, T]: the taps [B, T, taps * H], the output layer's input [B, T, H], and the last logits [B, V].

    The other positions' logits are never computed.
    """
    finals = []

    def intercept(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        finals.append(inputs[0].to(tokens.device))
        return inputs[0][:, -1:]

    only_final = list(taps) == [FINAL]
    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        outputs = model(tokens, output_hidden_states=not only_final, use_cache=False)
    final, logits = finals[0], outputs.logits[:, -1].to(tokens.device)
    if only_final:
        return final, final, logits
    return torch.cat([outputs.hidden_states[tap].to(tokens.device) for tap in taps], -1), final, logits
