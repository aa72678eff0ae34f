"""Weight loading: validation, device placement, tensor name mapping and LoRA adapters."""
