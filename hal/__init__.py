"""Chooses, for each call of an op, the fastest kernel that really works on this machine.

The names in `__all__` are the public interface; the submodules are not.
"""

from hal.backend import Backend, Library
from hal.discovery import register
from hal.errors import ArgumentError, HalError, NoKernel, PlanError, UnknownOp
from hal.explanation import Candidate, Explanation
from hal.lifecycle import freeze, prepare
from hal.plans.book import load_plan, save_plan
from hal.plans.sharing import share_plan
from hal.plans.tuner import tuning
from hal.platforms import Platform
from hal.policies import configure, policy
from hal.selection import explain
from hal.version import __version__

__all__ = [
    "ArgumentError",
    "Backend",
    "Candidate",
    "Explanation",
    "HalError",
    "Library",
    "NoKernel",
    "PlanError",
    "Platform",
    "UnknownOp",
    "__version__",
    "configure",
    "explain",
    "freeze",
    "load_plan",
    "policy",
    "prepare",
    "register",
    "save_plan",
    "share_plan",
    "tuning",
]
