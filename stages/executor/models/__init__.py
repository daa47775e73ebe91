"""Model definitions: one file a family, on the shared `decoder`. `hf` runs transformers' own instead."""
