"""Loading a peft adapter by merging it into its base model."""

from __future__ import annotations

import copy
import importlib.util
import json
import tempfile
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import UserError, first_line
from ..files import SHARD_INDEX, find_folder, open_safetensors, read_json, read_tensors
from .architecture import VOCABULARY_LAYERS, is_vocabulary_layer

CONFIG_FILE = "adapter_config.json"
# These kinds learn virtual tokens or extra attention, which cannot be expressed as a change of the base's weights.
_NOT_MERGEABLE = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT")
# torch.compile, FSDP and activation checkpointing put these into the names of the tensors that they wrap.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WHOLE_MODEL_FILES = ("model.safetensors", SHARD_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


def is_adapter(name: str, folder: Path) -> bool:
    """Return whether the folder holds an adapter. A merged model may still have the adapter's config beside it."""
    if not (folder / CONFIG_FILE).exists():
        return False
    if (folder / "config.json").exists():  # a model on the Hub may have weights that are not downloaded yet
        folder = find_folder(name, ["adapter_model.*", *_WHOLE_MODEL_FILES])
    if not any((folder / file).exists() for file in _WHOLE_MODEL_FILES):
        return True
    if weights := sorted(folder.glob("adapter_model.*")):
        raise UserError(
            f"{name} holds both a whole model and an adapter ({weights[0].name}), and does not say whether the adapter "
            "is merged in already. If it is, use a copy without the adapter's files. If not, give the adapter a folder "
            "of its own."
        )
    return False


class Adapter:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.settings = name, read_json(folder / CONFIG_FILE)
        self.base_name: str = self.settings.get("base_model_name_or_path") or ""
        if "lora_parameters" in self.settings:
            raise UserError(f"{name} is an MLX adapter, which peft cannot read. Merge it first, with mlx_lm.fuse.")
        if not self.base_name or not isinstance(self.base_name, str):
            raise UserError(f"{name} is an adapter, but its {CONFIG_FILE} has no base_model_name_or_path.")
        if Path(self.base_name).resolve() == folder.resolve() or self.base_name == name:
            raise UserError(f"{name} names itself as its base. Correct base_model_name_or_path in its {CONFIG_FILE}.")
        if (kind := self.settings.get("peft_type")) in _NOT_MERGEABLE:
            raise UserError(f"{name} is a {kind} adapter, which cannot be merged into its base model.")
        if self.settings.get("alora_invocation_tokens"):
            raise UserError(f"{name} is active only after its alora_invocation_tokens, so it cannot be merged.")

    @cached_property
    def weights_folder(self) -> Path:
        return find_folder(self.name, [CONFIG_FILE, "adapter_model.*"])

    def adapt_config(self, base_config: Any) -> Any:
        """Return the merged model's config, which differs if the adapter adds tokens or repeats layers."""
        config = copy.deepcopy(base_config)
        text = config.get_text_config()
        text.vocab_size = self._vocab_size(text.vocab_size)
        if ranges := self.settings.get("layer_replication"):
            layers = [layer for first, end in ranges for layer in range(first, end)]
            text.num_hidden_layers = len(layers)
            if getattr(text, "layer_types", None):
                text.layer_types = [text.layer_types[layer] for layer in layers]
        return config

    def _vocab_size(self, base_size: int) -> int:
        """Infer the vocabulary's size from the saved embedding or the trained token ids, since no setting has it."""
        for name, shape in self._shapes().items():
            parts = name.split(".")
            is_whole_matrix = parts[-1] == "weight" and parts[-2] in ("base_layer", *VOCABULARY_LAYERS)
            if is_whole_matrix and is_vocabulary_layer(name):
                return shape[0]
        trained = self.settings.get("trainable_token_indices") or []
        ids = [token for tokens in trained.values() for token in tokens] if isinstance(trained, dict) else trained
        return max(base_size, max(ids, default=0) + 1)

    def _shapes(self) -> dict[str, list[int]]:
        if (path := self.weights_folder / "adapter_model.safetensors").exists():
            return {name: list(tensor.shape) for name, tensor in open_safetensors(path).items()}
        if (path := self.weights_folder / "adapter_model.bin").exists():
            return {name: list(tensor.shape) for name, tensor in read_tensors(path).items()}
        return {}

    def _read_tensors(self) -> dict[str, Tensor]:
        """Read the adapter's tensors, under the names that they have in a model that is not wrapped."""
        paths = (self.weights_folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
        if (path := next((path for path in paths if path.exists()), None)) is None:
            raise UserError(f"{self.name} has no adapter_model.safetensors. Copy or download it again.")
        tensors = {}
        for name, tensor in read_tensors(path).items():
            plain = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
            if plain in tensors:
                raise UserError(f"{self.name} has tensor {plain} twice, once as {name}. Save the adapter again.")
            tensors[plain] = tensor.clone(memory_format=torch.contiguous_format)  # a pickle's may share their memory
        return tensors

    def _attach(self, model: Any) -> Any:
        """Return peft's model, or refuse the adapter unless its tensors are exactly those that its config calls for."""
        from peft import PeftModel

        tensors = self._read_tensors()
        # peft maps the file that it reads, so it gets a private copy. It only warns of tensors that do not match.
        with tempfile.TemporaryDirectory(prefix="drafthead-") as folder, warnings.catch_warnings(action="ignore"):
            Path(folder, CONFIG_FILE).write_text(json.dumps(self.settings))
            save_file(tensors, Path(folder, "adapter_model.safetensors"))
            adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
            report = adapted.load_adapter(folder, "default", torch_device="cpu")  # only this call returns a report
        advice = f"Check that its {CONFIG_FILE} is the one that it was trained with, and names the right base."
        unexpected = {name.replace(".default.", ".").removesuffix(".default") for name in report.unexpected_keys}
        if unused := [name for name in unexpected if not _is_second_copy(name, tensors.get(name), adapted)]:
            raise UserError(f"{self.name} has tensor {min(unused)}, which fits no part of {self.base_name}. {advice}")
        if report.missing_keys:
            raise UserError(f"{self.name} lacks tensor {min(report.missing_keys).replace('.default.', '.')}. {advice}")
        return adapted

    def merge_into(self, model: Any, vocab_size: int) -> Any:
        """Return a plain transformers model that computes the same as peft's model. This modifies `model`."""
        if importlib.util.find_spec("peft") is None:
            raise UserError(f"{self.name} is a LoRA adapter, which needs peft: pip install peft")
        _resize_vocabulary(model, vocab_size)
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        try:
            adapted = self._attach(model)
            # A merge into a shared weight would change every layer that shares it.
            if model.get_input_embeddings() is not embedding or model.get_output_embeddings() is not output:
                _unshare_weights([embedding, output])
                model.config.tie_word_embeddings = False
            if self.settings.get("layer_replication"):
                _unshare_weights(module for module in model.modules() if module is not output)
            with warnings.catch_warnings(action="ignore"):  # peft's warnings only matter when the result is saved
                return adapted.merge_and_unload()
        except (torch.OutOfMemoryError, UserError):
            raise
        except Exception as error:  # peft raises many kinds of error if an adapter does not match its base
            raise UserError(f"peft cannot merge {self.name} into {self.base_name}: {first_line(error)}") from error


def _is_second_copy(name: str, tensor: Tensor | None, adapted: nn.Module) -> bool:
    """Return whether the model holds these values already. peft may save a vocabulary layer under several names."""
    if tensor is None or not is_vocabulary_layer(name):
        return False
    loaded = (each for own, each in adapted.named_parameters() if is_vocabulary_layer(own) and not each.is_meta)
    return any(each.shape == tensor.shape and each.equal(tensor.to(each)) for each in loaded)


def _unshare_weights(modules: Iterable[nn.Module]) -> None:
    seen = set()
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                setattr(module, name, nn.Parameter(parameter.detach().clone()))
            seen.add(parameter)


@torch.no_grad()
def _resize_vocabulary(model: Any, size: int) -> None:
    """Resize the vocabulary. New rows start as the mean row, so that every load gives the same model."""
    old_size = len(model.get_input_embeddings().weight)
    if size != old_size:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[old_size:] = layer.weight[:old_size].mean(0)
