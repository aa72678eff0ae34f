"""The inference engine: the scheduler, the paged KV cache and the model runner, in one loop."""
