"""Model configuration, read from GGUF metadata or from config.json."""
