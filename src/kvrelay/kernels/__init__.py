"""Each fast kernel, beside its plain PyTorch reference."""
