"""From logits to tokens. `sampler` gives the order, and each other module is one step."""
