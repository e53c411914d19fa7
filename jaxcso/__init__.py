"""Conditional stochastic and bilevel optimization in JAX.

A problem says what to minimise, an estimator gives a gradient for it, and any optax optimizer takes the step.
"""

from jaxcso import extend, problems, prox, recipes
from jaxcso._backend.samplers import deterministic
from jaxcso._core.doubts import Failed
from jaxcso._core.hardware import assume_device_memory
from jaxcso._core.protocol import Estimator, Info
from jaxcso._core.stopping import Interrupted
from jaxcso._tracing.cpu_rewrites import rewrites
from jaxcso.bilevel._argmin import argmin
from jaxcso.bilevel._indexed import Indexed, epochs
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.bilevel._solve_inner import solve_inner
from jaxcso.bilevel.methods._aid import aid
from jaxcso.bilevel.methods._amigo import amigo
from jaxcso.bilevel.methods._bome import bome
from jaxcso.bilevel.methods._darts import darts
from jaxcso.bilevel.methods._direct import direct
from jaxcso.bilevel.methods._f2sa import f2sa
from jaxcso.bilevel.methods._hozog import hozog
from jaxcso.bilevel.methods._itd import itd
from jaxcso.bilevel.methods._pzobo import pzobo
from jaxcso.bilevel.methods._rtho import rtho
from jaxcso.bilevel.methods._saba import saba
from jaxcso.bilevel.methods._soba import soba
from jaxcso.bilevel.methods._stocbio import stocbio
from jaxcso.bilevel.solvers._black_box import BlackBox
from jaxcso.bilevel.solvers._inner_loop import InnerLoop
from jaxcso.bilevel.solvers._newton import Newton
from jaxcso.bilevel.solvers._proximal_gradient import ProximalGradient
from jaxcso.bilevel.solvers._solver import Solver
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso.methods._bsgd import bsgd
from jaxcso.cso.methods._bspiderboost import bspiderboost
from jaxcso.cso.methods._jackknife import jackknife
from jaxcso.cso.methods._mlmc import mlmc
from jaxcso.cso.methods._msvr import msvr
from jaxcso.cso.methods._saa import saa
from jaxcso.cso.methods._sox import sox
from jaxcso.cso.methods._spider import spider
from jaxcso.diagnostics._bilevel import BilevelDiagnosis
from jaxcso.diagnostics._diagnose import diagnose
from jaxcso.diagnostics._diagnosis import Diagnosis
from jaxcso.diagnostics._memory import memory_needed
from jaxcso.diagnostics._nested import NestedDiagnosis
from jaxcso.diagnostics._stationarity import moreau_stationarity
from jaxcso.minimizing._minimize import evaluate, minimize
from jaxcso.minimizing._minimum import Minimum, Value
from jaxcso.running._run import run
from jaxcso.running._state import Result
from jaxcso.transforms._links import as_loss, as_transform, project
from jaxcso.transforms._tasks import over_tasks

__version__ = "0.3.0"

__all__ = [
    "BilevelDiagnosis",
    "BilevelProblem",
    "BlackBox",
    "CSOProblem",
    "Diagnosis",
    "Estimator",
    "Failed",
    "Indexed",
    "Info",
    "InnerLoop",
    "Interrupted",
    "Minimum",
    "NestedDiagnosis",
    "Newton",
    "ProximalGradient",
    "Result",
    "Solver",
    "Value",
    "aid",
    "amigo",
    "argmin",
    "as_loss",
    "as_transform",
    "assume_device_memory",
    "bome",
    "bsgd",
    "bspiderboost",
    "darts",
    "deterministic",
    "diagnose",
    "direct",
    "epochs",
    "evaluate",
    "extend",
    "f2sa",
    "hozog",
    "itd",
    "jackknife",
    "memory_needed",
    "minimize",
    "mlmc",
    "moreau_stationarity",
    "msvr",
    "over_tasks",
    "problems",
    "project",
    "prox",
    "pzobo",
    "recipes",
    "rewrites",
    "rtho",
    "run",
    "saa",
    "saba",
    "soba",
    "solve_inner",
    "sox",
    "spider",
    "stocbio",
]
