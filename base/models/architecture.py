"""Finding the parts of any transformers language model by their structure, without knowing its family."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

FINAL = -1  # the tap for the target's last hidden state, after its final norm
TINY_LOGIT, HUGE_LOGIT = 2.0**-20, 2.0**40
VOCABULARY_LAYERS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings"}


def is_vocabulary_layer(tensor_name: str) -> bool:
    """Return whether the tensor belongs to the embedding or the output layer."""
    return not VOCABULARY_LAYERS.isdisjoint(tensor_name.split("."))


def auto_class(config: Any) -> Any:
    """Return the auto class that loads this model. Some multimodal ones are not listed as causal language models."""
    import transformers as hf

    is_multimodal = config.get_text_config() is not config and type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    return hf.AutoModelForImageTextToText if is_multimodal and not has_own_code else hf.AutoModelForCausalLM


def first_layer_config(config: Any) -> Any:
    """Return the first layer's config if sizes differ by layer, since transformers then gives none for the model."""
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def text_decoder(model: Any) -> Any:
    """Return the module that maps token ids to final hidden states, without a vision tower or the output layer.

    That is the innermost model that holds the embedding. `get_decoder` would give the whole model for some families.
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
    """Return whether the module holds stacked experts and runs them through transformers' `ExpertsInterface`."""
    return hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def expert_projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class Matrix(NamedTuple):
    """A weight parameter, and whether the model stores it as [inputs, outputs]."""

    parameter: Tensor
    is_transposed: bool

    @property
    def weight(self) -> Tensor:
        """View the parameter as [outputs, inputs], or as [experts, outputs, inputs]."""
        return self.parameter.data.mT if self.is_transposed else self.parameter.data


def matrices(decoder: nn.Module) -> Iterator[Matrix]:
    """Yield the weights of the decoder's linear layers and experts."""
    from transformers.pytorch_utils import Conv1D

    module: Any
    for module in decoder.modules():
        if isinstance(module, nn.Linear | Conv1D):
            yield Matrix(module.weight, isinstance(module, Conv1D))
        elif is_experts(module):
            yield from (Matrix(getattr(module, name), module.is_transposed) for name in expert_projections(module))


def vocabulary_matrices(model: Any) -> list[Matrix]:
    """Return the embedding and the output layer, or only one of them if they are tied."""
    weights = dict.fromkeys(module.weight for module in (model.get_input_embeddings(), model.get_output_embeddings()))
    return [Matrix(weight, False) for weight in weights]


def all_matrices(model: Any) -> list[Matrix]:
    """Return each matrix of the text decoder and of the vocabulary layers once."""
    found = [*matrices(text_decoder(model)), *vocabulary_matrices(model)]
    return list({matrix.parameter: matrix for matrix in found}.values())


@torch.no_grad()
def run_for_features(
    model: Any, tokens: Tensor, taps: Sequence[int], cache: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `tokens` [B, T] through the model, without computing the logits of any position except the last.

    Return the features [B, T, taps * H], the output layer's input [B, T, H], and the last position's logits [B, V].
    With one of transformers' caches, the tokens continue the text that it holds.
    """
    finals = []

    def intercept(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        finals.append(inputs[0].to(tokens.device))
        return inputs[0][:, -1:]

    only_final = list(taps) == [FINAL]
    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        caching = {"use_cache": False} if cache is None else {"use_cache": True, "past_key_values": cache}
        outputs = model(tokens, output_hidden_states=not only_final, **caching)
    final, logits = finals[0], outputs.logits[:, -1].to(tokens.device)
    if only_final:
        return final, final, logits
    return torch.cat([outputs.hidden_states[tap].to(tokens.device) for tap in taps], -1), final, logits


class OutputScaling(NamedTuple):
    """The factors and the cap that a family applies around its output layer."""

    input_scale: float  # multiplies the decoder's final hidden state, and is 1 for most families
    logit_scale: float
    cap: float  # 0 means that the logits are not capped


def measure_output_scaling(model: Any, decoder: Any) -> OutputScaling:
    """Measure the scaling in one forward pass, since families name these settings in many different ways.

    The input scale is a ratio of norms. For the rest, the output layer's result is replaced with one tiny and one huge
    logit: the model's output then shows the scale in the first, and the cap in the second.
    """
    states: list[Tensor] = []

    def replace_logits(_: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        states.append(inputs[0])
        known = torch.zeros_like(logits, dtype=torch.float32)
        known[..., 0], known[..., 1] = TINY_LOGIT, HUGE_LOGIT
        return known

    with (
        decoder.register_forward_hook(lambda _, __, output: states.append(output[0])),
        model.get_output_embeddings().register_forward_hook(replace_logits),
    ):
        tiny, huge = model(torch.arange(2)[None], use_cache=False).logits[0, -1, :2].tolist()
    final_norm, scaled_norm = states[0].double().norm(), states[-1].double().norm()
    logit_scale = tiny / TINY_LOGIT
    is_capped = huge < logit_scale * HUGE_LOGIT / 2
    return OutputScaling(float((scaled_norm / final_norm).nan_to_num(1)), logit_scale, huge if is_capped else 0.0)
