"""LoRA adapters, from disk to device: `files`, `peft`, `library`, `places` and `stack`, in that order.

`io.adapters` holds the library to what the bus says. It, `files` and `places` import no torch.
"""
