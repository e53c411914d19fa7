import jax
import numpy as np

from tests.support import import_with_nnx

nnx, transformer = map(import_with_nnx, ("flax.nnx", "experiments.models.transformer"))
SIZES = {"width": 8, "blocks": 2, "heads": 2, "length": 6}


def test_a_byte_is_predicted_from_earlier_bytes_of_its_own_row_alone():
    init, losses = transformer.language_model(**SIZES)
    text = np.random.default_rng(0).integers(0, 256, (2, 7), np.uint8)
    changed = text.copy()
    changed[0, 3] ^= 1

    @jax.jit
    def outputs(key):
        model = transformer.Transformer(**SIZES, rngs=nnx.Rngs(key))
        return model(text[:, :-1]), model(changed[:, :-1]), losses(init(key), text)

    logits, changed_logits, found = outputs(jax.random.key(0))
    assert (np.abs(logits - changed_logits).max(-1) > 1e-6).tolist() == [[False] * 3 + [True] * 3, [False] * 6]
    picked = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), text[:, 1:, None], -1)
    np.testing.assert_allclose(found, -picked.mean((1, 2)), rtol=1e-5)
