"""A small causal transformer over bytes, in Flax NNX, with normalisation before each sublayer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx

BYTES = 256


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.query_key_value = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.mix = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        *rows, length, _ = hidden.shape
        projected = self.query_key_value(self.attention_norm(hidden)).reshape(*rows, length, 3 * self.heads, -1)
        query, key, value = jnp.split(projected.swapaxes(-2, -3), 3, axis=-3)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        attended = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)) @ value
        hidden += self.mix(attended.swapaxes(-2, -3).reshape(hidden.shape))
        return hidden + self.down(nnx.gelu(self.up(self.mlp_norm(hidden))))


class Transformer(nnx.Module):
    """Maps bytes of shape (..., length) to the logits of each next byte, of shape (..., length, 256)."""

    def __init__(self, *, width: int, blocks: int, heads: int, length: int, rngs: nnx.Rngs) -> None:
        self.bytes, self.places = nnx.Embed(BYTES, width, rngs=rngs), nnx.Embed(length, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(width, heads, rngs) for _ in range(blocks)))
        self.norm, self.head = nnx.RMSNorm(width, rngs=rngs), nnx.Linear(width, BYTES, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        hidden = self.bytes(text.astype(jnp.int32)) + self.places.embedding[: text.shape[-1]]
        return self.head(self.norm(self.blocks(hidden)))


def language_model(
    *, width: int = 64, blocks: int = 2, heads: int = 4, length: int = 64
) -> tuple[Callable[[jax.Array], nnx.State], Callable[[nnx.State, jax.Array], jax.Array]]:
    """The model as two pure functions: ``init(key) -> params`` and ``losses(params, text)``.

    ``text`` holds bytes, in the shape (..., length + 1). Its losses, of shape (...), are each row's mean nats a byte.
    """

    def build(key: jax.Array) -> Transformer:
        return Transformer(width=width, blocks=blocks, heads=heads, length=length, rngs=nnx.Rngs(key))

    graph = nnx.graphdef(nnx.eval_shape(lambda: build(jax.random.key(0))))

    def losses(params: nnx.State, text: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(text[..., :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[..., 1:].astype(jnp.int32)).mean(-1)

    return lambda key: nnx.state(build(key)), losses
