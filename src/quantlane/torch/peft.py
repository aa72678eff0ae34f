"""Dequantizes the layer copies that PEFT's `modules_to_save` creates, so that they can train."""

from torch import nn

from quantlane.torch.modules import PackedModule


def unpack_trained_copies(
    parent: nn.Module, name: str, child: nn.Module | None
) -> nn.Module | None:
    """Unpack layers added to `modules_to_save`, as a torch module registration hook.

    A return value other than None replaces `child`.
    """
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        vars(child)["holds_trained_copies"] = True
    elif "holds_trained_copies" in vars(parent) and child is not None:
        if isinstance(child, PackedModule):
            return child.unpack()
        for path, layer in list(child.named_modules()):
            if isinstance(layer, PackedModule):
                child.set_submodule(path, layer.unpack())
    return None
