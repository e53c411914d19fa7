"""What a method written outside the library needs: an oracle for its problem, and a builder for its estimator."""

from jaxcso.cso._building import cso_estimator
from jaxcso.cso._oracle import CSOOracle

__all__ = ["CSOOracle", "cso_estimator"]
