"""Reads the MTP layer of a model, and writes one for vLLM and SGLang.

Both engines load an MTP layer from a folder like the model's own, and skip its other layers. An export is therefore the
target's config.json and the layer's tensors, under the names that the target gives them.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import torch

from ...base.errors import UserError
from ...base.files import SHARD_INDEX, find_folder, open_safetensors, read_json, shard_of_tensor
from ...base.models.gguf.source import GgufSource
from ...base.models.mtp import LAYOUTS, StoredMtpLayer, family_of
from ...base.models.opening import open_model
from ...base.models.source import ModelSource
from ...base.models.stored_weights import ACTIVATION_SCALES, Fp8Weights, StoredWeights, format_name
from ..kinds import NATIVE_HEAD
from ..mtp import MtpConfig, mtp_settings
from .card import hub_name
from .export_target import ExportTarget
from .published import ExportedHead, Tensors, cannot_express

EXPORT_KEY = "mtp_only"  # an export's config has this key, since it otherwise looks like a whole model's
_MTP_TENSOR = re.compile(r"(^|\.)(mtp|mtp_layers|eh_proj)\.")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")


def means_native_head(name: object) -> bool:
    """Return whether `name` asks for the target's own MTP layer. A folder of that name comes first."""
    return isinstance(name, str | Path) and str(name) == NATIVE_HEAD and not os.path.isdir(name)


def stored_layer(source: ModelSource) -> StoredMtpLayer:
    """Return the place of the model's MTP layer. An adapter has its base model's."""
    while source.base is not None:
        source = source.base
    layer = StoredMtpLayer(source.name, source.folder, source.text_config)
    if isinstance(source, GgufSource):
        raise UserError(
            f"{source.name} is a GGUF file, and MTP layers are read only from safetensors. If the model that it was "
            "made from has one, name that model as the head, or as head.init_from."
        )
    return layer


def has_mtp_layer(source: ModelSource) -> bool:
    try:
        return stored_layer(source).exists
    except UserError:
        return False


def open_if_it_holds_a_layer(name: str | Path, saved: dict[str, Any]) -> ModelSource | None:
    """Open an export, or a whole model that has an MTP layer. Return None for anything else."""
    if family_of(str(saved.get("model_type"))) not in LAYOUTS:
        return None
    # Other heads may have a config of these families too, so the tensors decide.
    index = shard_of_tensor(find_folder(name, ["config.json", SHARD_INDEX]))
    whole = None if index else find_folder(name, ["model.safetensors"]) / "model.safetensors"
    names = open_safetensors(whole) if whole and whole.exists() else index
    return open_model(name) if any(_MTP_TENSOR.search(each) for each in names) else None


def read(source: ModelSource) -> tuple[MtpConfig, Tensors]:
    """Return the model's first MTP layer as our config and tensors. One that is stored in FP8 is dequantized."""
    layer, text = stored_layer(source), source.text_config
    lazy = layer.weights(source.stored_quantization).state_dict(torch.bfloat16)
    tensors = {layer.own_name(name): each[...] for name, each in lazy.items() if not name.endswith(ACTIVATION_SCALES)}
    if source.stored_quantization and not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise UserError(
            f"the MTP layer of {source.name} is quantized with {format_name(source.stored_quantization)}, and only "
            "16-bit and FP8 layers are read. Name the model's 16-bit weights as the head, or as head.init_from."
        )
    is_export = getattr(source.config, EXPORT_KEY, False)
    target = getattr(source.config, "base_model_name_or_path", None) if is_export else source.recorded_name
    settings = mtp_settings(text, source.name)
    settings["layer"].pop(EXPORT_KEY, None)
    config = MtpConfig(hidden_size=text.hidden_size, vocab_size=text.vocab_size, target=target, **settings)
    return config, _with_stacked_experts(tensors)


def _with_stacked_experts(tensors: Tensors) -> Tensors:
    """Stack separate experts, as transformers holds them. An incomplete set is left for `assemble` to refuse."""
    separate = [match for name in tensors if (match := _EXPERT.fullmatch(name))]
    if not separate:
        return tensors
    prefix, count = separate[0][1], len(separate) // 3
    names = {part: [f"{prefix}.{at}.{part}_proj.weight" for at in range(count)] for part in ("gate", "up", "down")}
    try:
        gate, up, down = (torch.stack([tensors[name] for name in each]) for each in names.values())
        stacks = {f"{prefix}.gate_up_proj": torch.cat((gate, up), 1), f"{prefix}.down_proj": down}
    except (KeyError, RuntimeError):
        return tensors
    stacked = {name for each in names.values() for name in each}
    return {name: tensor for name, tensor in tensors.items() if name not in stacked} | stacks


def write(config: MtpConfig, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    source = open_model(target.model)
    if isinstance(source, GgufSource):
        raise cannot_express(format, "an MTP layer for a GGUF file. Name the model that it was made from with --target")
    layer = stored_layer(source)
    tensors = {layer.stored_name(name): tensor for name, tensor in tensors.items()}
    if source.stored_quantization:
        tensors = _quantized_like(_quantized_original(layer, source, format), tensors, format)
    else:
        tensors = _with_separate_experts(tensors)
    # Current releases take these two from the target, but earlier ones and pipeline stages read them from here.
    tensors[layer.numbered(layer.layout.embedding)] = target.read_embedding()
    if not any(getattr(each, "tie_word_embeddings", False) for each in (source.config, source.text_config)):
        tensors[layer.numbered(layer.layout.output_layer)] = target.read_output_layer()

    saved = read_json(source.folder / "config.json")
    for key in ("auto_map", "_name_or_path"):  # the export has none of the model's code, and transformers needs none
        saved.pop(key, None)
    saved["model_type"] = source.config.model_type
    saved.get("text_config", saved)[layer.layout.count_key] = 1
    if source.stored_quantization:
        saved.setdefault("quantization_config", source.stored_quantization)
    return ExportedHead(config, saved | {EXPORT_KEY: True, "base_model_name_or_path": hub_name(target.name)}, tensors)


def _with_separate_experts(tensors: Tensors) -> Tensors:
    """Give each expert its own tensors, which is the form that every family's loader takes."""
    separate = {}
    for name, tensor in tensors.items():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts"):
            separate[name] = tensor
            continue
        parts = zip(("gate", "up"), tensor.chunk(2, 1)) if last == "gate_up_proj" else [("down", tensor)]
        separate |= {
            f"{prefix}.{at}.{part}_proj.weight": each for part, stack in parts for at, each in enumerate(stack)
        }
    return separate


def _quantized_original(layer: StoredMtpLayer, source: ModelSource, format: str) -> StoredWeights:
    layer.download_listing()
    if not layer.is_listed:
        raise cannot_express(
            format, "an MTP layer for a quantized target that has none. Name its 16-bit weights with --target"
        )
    return layer.weights(source.stored_quantization)


def _quantized_like(original: StoredWeights, tensors: Tensors, format: str) -> Tensors:
    """Store each tensor as the target stores its own, because vLLM builds the layer with the target's quantization."""
    if not tensors.keys() <= original.tensors.keys():
        tensors = _with_separate_experts(tensors)
    if not all(name in original.tensors and original.tensors[name].dtype.is_floating_point for name in tensors):
        raise cannot_express(
            format,
            f"an MTP layer in {format_name(original.settings)}, as {original.name} has it. Export it for a 16-bit or "
            "FP8 copy of the model with --target",
        )
    stored = {name: each.read() for name, each in original.tensors.items() if name.endswith(ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        stored |= original.quantize_like(name, tensor) if isinstance(original, Fp8Weights) else {name: tensor}
    return stored
