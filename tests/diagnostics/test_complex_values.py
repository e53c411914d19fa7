import jax
import pytest

import jaxcso
from tests.support import KEY, assert_close, waves


@pytest.mark.slow
def test_diagnose_measures_a_complex_value_as_its_two_parts_under_strict_promotion():
    def measured(problem):
        with jax.numpy_dtype_promotion("strict"):
            estimators = [jaxcso.bsgd(problem, inner_samples=1)]
            report = jaxcso.diagnose(problem, 0.6, estimators, key=KEY, repeats=10, inner_samples=4, outer_samples=64)
        return report.reference_norm.value, report.levels.bsgd_bias[1].value, report.levels.bsgd_variance[4].value

    assert_close(*map(measured, waves("mean")), 1e-3)
