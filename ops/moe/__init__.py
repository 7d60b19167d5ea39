"""Mixtures of experts."""

from ops.moe.fused import *
from ops.moe.grouped import *
from ops.moe.route import *
from ops.moe.splits import *
from ops.moe.weights import *
