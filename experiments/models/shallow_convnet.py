"""One wide convolution, whose features are good even while its kernel is random."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp

SPAN = 3  # of the kernel, in blocks of 2 x 2 pixels


class ShallowConvNet(nn.Module):
    """A 6 x 6 convolution at stride 2, ReLU and 2 x 2 average pooling. Maps (batch, 28, 28, 1) to (batch, 36 width).

    Each filter is centred, so that it sees edges and not brightness. Each image's features are centred and have norm 1,
    so that the kernel's scale does not matter and a head's curvature is at most 1.
    """

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.normal(1.0), (self.width, 4 * SPAN**2))
        # One matrix product, with the batch last, for the reasons given in `pooling`.
        blocks = images.reshape(-1, 14, 2, 14, 2).transpose(2, 4, 1, 3, 0).reshape(4, 14, 14, -1)
        offsets = itertools.product(range(SPAN), repeat=2)
        patches = jnp.concatenate([blocks[:, i : i + 12, j : j + 12] for i, j in offsets])
        maps = nn.relu((kernel - kernel.mean(axis=1, keepdims=True)) @ patches.reshape(len(patches), -1))
        windows = maps.reshape(self.width, 6, 2, 6, 2, -1)
        pooled = sum(windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1))
        features = jnp.reshape(pooled, (-1, len(images)))
        features -= features.mean(axis=0)
        return (features * jax.lax.rsqrt((features**2).sum(axis=0) + 1e-6)).T
