"""The paged KV cache: page allocation and prefix caching on the host, storage on the device."""
