"""Dense products."""

from ops.gemm.bf16 import *
from ops.gemm.fp8_block import *
from ops.gemm.linear import *
from ops.gemm.projection import *
from ops.gemm.scales import *
