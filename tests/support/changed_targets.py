"""Tiny targets with altered weights, which an evaluation must tell from the original."""

from safetensors.torch import load_file, save_file
from tiny import make_target


def changed_target(folder, change, **settings):
    """Make a tiny target in the folder, and let `change` alter its dictionary of tensors in place."""
    make_target(folder, **settings)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
