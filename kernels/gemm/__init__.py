"""Matrix products: dense, FP8 and LoRA."""
