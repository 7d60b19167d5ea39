"""Chooses, for each call of an op, the fastest kernel that really works on this machine.

The names in `__all__` are the public interface; the submodules are not.
"""

import sys

from hal.backend import Backend, Library
from hal.backend.discovery import register
from hal.dispatch.define import define_op
from hal.errors import ArgumentError, HalError, NoKernel, PlanError, UnknownOp
from hal.op.arguments import Arguments
from hal.op.inputs import Inputs
from hal.op.packed import PackedWeight, WeightFormat
from hal.op.roles import Cache, CacheInput, LargeInput, Mutated, Output, SmallWeight, Weight
from hal.plans.store import load_plan, save_plan
from hal.platforms import Platform, Vendor
from hal.selection import explanation
from hal.selection.explanation import Candidate, Explanation
from hal.selection.lifecycle import freeze, prepare
from hal.selection.packing import pack
from hal.selection.policies import configure, policy
from hal.selection.ranking import explain
from hal.selection.sharing import share_plan
from hal.tuner.measurement import tuning
from hal.version import __version__

sys.modules["hal.explanation"] = explanation  # Where pickles of release 0.1.0 look.

__all__ = [
    "ArgumentError",
    "Arguments",
    "Backend",
    "Cache",
    "CacheInput",
    "Candidate",
    "Explanation",
    "HalError",
    "Inputs",
    "LargeInput",
    "Library",
    "Mutated",
    "NoKernel",
    "Output",
    "PackedWeight",
    "PlanError",
    "Platform",
    "SmallWeight",
    "UnknownOp",
    "Vendor",
    "Weight",
    "WeightFormat",
    "__version__",
    "configure",
    "define_op",
    "explain",
    "freeze",
    "load_plan",
    "pack",
    "policy",
    "prepare",
    "register",
    "save_plan",
    "share_plan",
    "tuning",
]
