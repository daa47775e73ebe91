"""Qwen3.5's MTP head in plain PyTorch, from its description, and tiny checkpoints that have one."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from tests.stages.executor.harness import random_tokens
from tests.stages.executor.hybrids import save_published
from tokenbus.stages.executor.weights import DummyWeights

TEXT = [ord("a") - ord("!") + letter for letter in random_tokens(96, seed=7, vocab=8)]
"""Of so few letters that the latest token says little about the next."""
DEPTH = 3


class Norm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.weight)


def modules(**parts):
    return nn.ModuleDict(
        {
            name: nn.Linear(*part, bias=False) if isinstance(part, tuple) else part
            for name, part in parts.items()
        }
    )


class PlainHead(nn.Module):
    """Its parameters have their published names, less `mtp.`."""

    def __init__(self, config):
        super().__init__()
        hidden, size, wide = config.hidden_size, config.head_dim, config.intermediate_size
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        self.size, self.rope = size, config.rope_parameters
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Norm(hidden) for _ in range(3))
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        attention = modules(
            q_proj=(hidden, 2 * queries),
            k_proj=(hidden, keys),
            v_proj=(hidden, keys),
            o_proj=(queries, hidden),
            q_norm=Norm(size),
            k_norm=Norm(size),
        )
        mlp = modules(gate_proj=(hidden, wide), up_proj=(hidden, wide), down_proj=(wide, hidden))
        norms = {"input_layernorm": Norm(hidden), "post_attention_layernorm": Norm(hidden)}
        self.layers = nn.ModuleList([modules(self_attn=attention, mlp=mlp, **norms)])

    def forward(self, model, tokens):
        """The model's logits, and then those of each draft. Row i of draft d predicts token i + d + 2."""
        states = model.model(tokens[None], use_cache=False).last_hidden_state[0]
        logits, keys, values, count = [model.lm_head(states)], [], [], len(tokens)
        layer, visible = self.layers[0], torch.ones(count, count, dtype=torch.bool).tril()
        for depth in range(DEPTH):
            embeddings = model.model.embed_tokens(tokens.roll(-1 - depth))
            x = self.fc(
                torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], 1)
            )
            x = x + self.attend(layer.input_layernorm(x), torch.arange(count) + depth, keys, values, visible)
            normed = layer.post_attention_layernorm(x)
            x = x + layer.mlp.down_proj(
                functional.silu(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed)
            )
            states = self.norm(x)
            logits.append(model.lm_head(states))
            # A later draft sees the text before it, and the drafts that it follows.
            visible = torch.cat([visible, torch.eye(count, dtype=torch.bool)], 1)
        return logits

    def attend(self, x, positions, keys, values, visible):
        own, count = self.layers[0].self_attn, len(x)
        query, gate = own.q_proj(x).view(count, -1, 2, self.size).unbind(2)
        keys.append(self.rotate(own.k_norm(own.k_proj(x).view(count, -1, self.size)), positions))
        values.append(own.v_proj(x).view(count, -1, self.size))
        parts = self.rotate(own.q_norm(query), positions), torch.cat(keys), torch.cat(values)
        mixed = functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), visible, enable_gqa=True
        )
        return own.o_proj((mixed.transpose(0, 1) * gate.sigmoid()).flatten(1))

    def rotate(self, heads, positions):
        half = int(self.size * self.rope["partial_rotary_factor"]) // 2
        angles = positions[:, None, None] / self.rope["rope_theta"] ** (torch.arange(half) / half)
        low, high, rest = heads.split([half, half, self.size - 2 * half], -1)
        turned = low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()
        return torch.cat([*turned, rest], -1)


def rewrite(folder, change):
    """`change` edits the checkpoint's tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_with_head(folder, *, trained=False):
    """Returns transformers' model, and the plain head."""
    model = save_published(folder, "dense", mtp_num_hidden_layers=1, tie_word_embeddings=False)
    head, draw = PlainHead(model.config), DummyWeights(torch.device("cpu"), torch.float32)
    for name, parameter in head.named_parameters():
        parameter.data.copy_(draw.get(name, *parameter.shape) - float("norm" in name))
    # The head normalizes the state again, so only an uneven final norm makes a difference to it.
    model.model.norm.weight.data.copy_(torch.randn(model.config.hidden_size) - 1)
    if trained:
        learn_text(model, head)
    tensors = {
        name.replace("model.", "model.language_model.", 1): one for name, one in model.state_dict().items()
    }
    tensors |= {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    rewrite(folder, lambda stored: stored.update(tensors))
    return model, head


def learn_text(model, head):
    tokens, optimizer = torch.tensor(TEXT), torch.optim.Adam([*model.parameters(), *head.parameters()], 5e-3)
    for _ in range(150):
        losses = [
            functional.cross_entropy(logits[:-ahead], tokens[ahead:], reduction="none")
            for ahead, logits in enumerate(head(model, tokens), 1)
        ]
        if torch.cat(losses).max() < 0.5:
            return
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
    raise AssertionError("the text was not learned")
