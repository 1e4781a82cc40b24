"""An exported MTP layer has the tensors that its target has, under the same names and in the same format."""

import json
import shlex
import shutil

import pytest
import torch
from mtp_models import SETTINGS, change_tensors, make_mtp_model
from safetensors.torch import load_file, save_file

from drafthead.base.errors import UserError
from drafthead.heads import export_head, load_head
from drafthead.heads.config import HeadConfig
from drafthead.heads.formats.checkpoint import is_head
from drafthead.serve.http import cli


def layer_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    is_copy = {name: name.endswith(("embed_tokens.weight", "head.weight")) for name in tensors}
    return {
        name: each for name, each in tensors.items() if ("mtp" in name or "layers.3." in name) and not is_copy[name]
    }


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    make_mtp_model(folder := tmp_path_factory.mktemp("deepseek"), "deepseek_v3")
    return folder


@pytest.mark.parametrize("family", SETTINGS)
def test_an_export_restores_the_targets_own_tensors_and_loads_again(tmp_path, family):
    model, exported = tmp_path / "model", tmp_path / "exported"
    make_mtp_model(model, family)
    command = cli.parse_command(shlex.split(export_head("mtp", "vllm", exported, model))[2:])
    assert (command.target, command.head, command.speculative_config["method"]) == (str(model), str(exported), "mtp")
    if family != "qwen3_5_moe_text":  # its stacked experts are written separately
        torch.testing.assert_close(layer_tensors(exported), layer_tensors(model), atol=0, rtol=0)
    assert len(load_file(exported / "model.safetensors")) == len(layer_tensors(exported)) + 2

    head, again = load_head(model), load_head(exported)
    torch.testing.assert_close(again.state_dict(), head.state_dict(), atol=0, rtol=0)
    assert (again.config.layer, again.config.hidden_first) == (head.config.layer, head.config.hidden_first)
    assert HeadConfig.from_json(json.loads(json.dumps(head.config.to_json()))) == head.config
    assert is_head(exported) and not is_head(model)
    text = (exported / "config.json").read_text()
    assert "auto_map" not in text and str(tmp_path) not in text + json.dumps(head.config.layer)


def test_sglang_gets_its_algorithm_and_other_layouts_refuse(deepseek, tmp_path):
    assert "--speculative-algorithm NEXTN" in export_head("mtp", "sglang", tmp_path / "sglang", deepseek)
    with pytest.raises(UserError, match="cannot express a head of type mtp"):
        export_head("mtp", "speculators", tmp_path / "speculators", deepseek)


def test_only_the_shards_that_hold_the_layer_are_read(deepseek, tmp_path):
    shutil.copy(deepseek / "config.json", tmp_path)
    own = layer_tensors(deepseek) | {"model.layers.3.shared_head.head.weight": torch.zeros(1)}
    save_file(own, tmp_path / "last.safetensors")
    shards = dict.fromkeys(own, "last.safetensors") | {"model.embed_tokens.weight": "absent.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.testing.assert_close(load_head(tmp_path).state_dict(), load_head(deepseek).state_dict(), atol=0, rtol=0)


def in_fp8_blocks(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight") and "eh_proj" not in name]:
        rows, columns = tensors[name].shape
        scales = (1 + torch.rand(-(-rows // 16), -(-columns // 16))) * tensors[name].abs().max() / 448
        per_weight = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[:rows, :columns]
        tensors |= {name: (tensors[name] / per_weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    return tensors


def test_an_fp8_target_gives_and_gets_an_fp8_layer(deepseek, tmp_path):
    model = shutil.copytree(deepseek, tmp_path / "fp8")
    change_tensors(model, in_fp8_blocks)
    edit_config(model, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    head, close = load_head(model).float(), {"atol": 1e-3, "rtol": 0.07}
    torch.testing.assert_close(head.state_dict(), load_head(deepseek).state_dict(), **close)

    head.layer.mlp.experts.down_proj.mul_(5)  # this no longer fits the stored scales
    export_head(head, "vllm", tmp_path / "exported")
    formats = [
        {name: (x.dtype, x.shape) for name, x in layer_tensors(at).items()} for at in (model, tmp_path / "exported")
    ]
    assert formats[0] == formats[1]
    torch.testing.assert_close(load_head(tmp_path / "exported").float().state_dict(), head.state_dict(), **close)


def test_a_layer_in_another_quantized_format_is_refused(deepseek, tmp_path):
    model = shutil.copytree(deepseek, tmp_path / "gptq")
    edit_config(model, quantization_config={"quant_method": "gptq", "bits": 4})
    export_head(load_head(model), "vllm", tmp_path / "left in 16 bits")
    packed = "model.layers.3.self_attn.o_proj.weight"
    change_tensors(model, lambda tensors: tensors | {packed: tensors[packed].int()})
    with pytest.raises(UserError, match="quantized with gptq"):
        load_head(model)
    with pytest.raises(UserError, match="cannot express an MTP layer in gptq"):
        export_head(load_head(deepseek), "vllm", tmp_path / "exported", model)
