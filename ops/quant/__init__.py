"""Activations to fp8, alone or straight after the op that makes them."""

from ops.quant.fused import *
from ops.quant.groups import *
