"""GPT-2 as a function of the arrays in its Hugging Face checkpoint, with LoRA on the attention layers."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

Lora = list[tuple[jax.Array, jax.Array]]  # for each block, the factors of a change to its queries, keys and values


@dataclasses.dataclass(frozen=True)
class GPT2:
    weights: dict[str, jax.Array]
    blocks: int
    heads: int
    encode: Callable[[str], list[int]]

    @classmethod
    def pretrained(cls, name: str) -> "GPT2":
        """By its name on the hub, or from a folder with the same three files."""
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open
        from tokenizers import Tokenizer

        def path(file: str) -> str:
            return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)

        config, tokenizer = (
            json.loads(Path(path("config.json")).read_bytes()),
            Tokenizer.from_file(path("tokenizer.json")).compile(),
        )
        with safe_open(path("model.safetensors"), "np") as file:
            names = [name for name in file.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118
            weights = {name.removeprefix("transformer."): jnp.asarray(file.get_tensor(name)) for name in names}
        return cls(weights, config["n_layer"], config["n_head"], lambda text: list(tokenizer.encode(text).ids))

    @classmethod
    def tiny(cls, width: int = 16, blocks: int = 2) -> "GPT2":
        """Random weights, over bytes."""
        shapes: dict[str, tuple[int, ...]] = {"wte": (256, width), "wpe": (64, width), "ln_f": (width,)}
        for block in range(blocks):
            parts = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
            shapes |= {f"h.{block}.{name}": (a * width, b * width) for name, (a, b) in parts.items()}
            shapes |= {f"h.{block}.ln_1": (width,), f"h.{block}.ln_2": (width,)}
        random = np.random.default_rng(0)
        weights: dict[str, jax.Array] = {}
        for name, shape in shapes.items():
            matrix = random.normal(size=shape) / width**0.5 if len(shape) == 2 else np.ones(shape)
            weights |= {f"{name}.weight": jnp.asarray(matrix), f"{name}.bias": jnp.zeros(shape[-1])}
        return cls(weights, blocks, 2, lambda text: list(text.encode("latin-1")))

    def draw_lora(self, key: jax.Array, rank: int = 4) -> Lora:
        """The second factors are zero, so the model starts as it was."""
        width = self.weights["wte.weight"].shape[1]
        first = jax.random.normal(key, (self.blocks, width, rank)) / width**0.5
        return [(factor, jnp.zeros((rank, 3 * width))) for factor in first]

    def loss(self, lora: Lora, tokens: jax.Array) -> jax.Array:
        """The mean nats of each token of one text, given those before it."""
        weights, length = self.weights, len(tokens) - 1

        def linear(name: str, inputs: jax.Array) -> jax.Array:
            return inputs @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def normalised(name: str, inputs: jax.Array) -> jax.Array:
            standard = jax.nn.standardize(inputs, variance=inputs.var(-1, keepdims=True))
            return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        hidden = weights["wte.weight"][tokens[:-1]] + weights["wpe.weight"][:length]
        for block, (down, up) in enumerate(lora):
            inputs = normalised(f"h.{block}.ln_1", hidden)
            projected = linear(f"h.{block}.attn.c_attn", inputs) + inputs @ down @ up
            query, key, value = projected.reshape(length, 3, self.heads, -1).transpose(1, 2, 0, 3)
            scores = jnp.where(np.tri(length, dtype=bool), query @ key.mT / query.shape[-1] ** 0.5, -1e9)
            hidden += linear(
                f"h.{block}.attn.c_proj", (jax.nn.softmax(scores) @ value).swapaxes(0, 1).reshape(length, -1)
            )
            widened = linear(f"h.{block}.mlp.c_fc", normalised(f"h.{block}.ln_2", hidden))
            hidden += linear(f"h.{block}.mlp.c_proj", jax.nn.gelu(widened))
        logits = normalised("ln_f", hidden) @ weights["wte.weight"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()
