"""The executor: scheduler, KV cache, model and sampler. The only stage that imports torch."""
