"""Conditional stochastic and bilevel optimization in JAX.

A problem says what to minimise, an estimator gives a gradient for it, and any optax optimizer takes the step.
"""

from jaxcso import problems, recipes
from jaxcso._backend.samplers import deterministic
from jaxcso._core.protocol import Estimator, Info
from jaxcso.bilevel._implicit import aid, amigo, stocbio
from jaxcso.bilevel._inner import solve_inner
from jaxcso.bilevel._penalty import f2sa
from jaxcso.bilevel._problem import BilevelProblem, BlackBox, InnerLoop
from jaxcso.bilevel._single_loop import darts, saba, soba
from jaxcso.bilevel._unrolling import itd
from jaxcso.bilevel._zeroth_order import direct, hozog, pzobo
from jaxcso.cso._bsgd import bsgd, saa
from jaxcso.cso._levels import jackknife, mlmc
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._spider import bspiderboost, spider
from jaxcso.cso._trackers import msvr, sox
from jaxcso.diagnostics._diagnose import diagnose
from jaxcso.diagnostics._diagnosis import Diagnosis
from jaxcso.diagnostics._stationarity import moreau_stationarity
from jaxcso.running._result import Interrupted, Result
from jaxcso.running._run import run
from jaxcso.running._tasks import over_tasks
from jaxcso.running._transforms import as_loss, as_transform, project

__version__ = "0.1.0"

__all__ = [
    "BilevelProblem",
    "BlackBox",
    "CSOProblem",
    "Diagnosis",
    "Estimator",
    "Info",
    "InnerLoop",
    "Interrupted",
    "Result",
    "aid",
    "amigo",
    "as_loss",
    "as_transform",
    "bsgd",
    "bspiderboost",
    "darts",
    "deterministic",
    "diagnose",
    "direct",
    "f2sa",
    "hozog",
    "itd",
    "jackknife",
    "mlmc",
    "moreau_stationarity",
    "msvr",
    "over_tasks",
    "problems",
    "project",
    "pzobo",
    "recipes",
    "run",
    "saa",
    "saba",
    "soba",
    "solve_inner",
    "sox",
    "spider",
    "stocbio",
]
