"""The ops, by name through `call` or as typed functions. docs/ops.md has their contracts."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from hal.definition import find_op as _find_op
from hal.entry import functions as _functions
from hal.entry import result_types as _result_types

if TYPE_CHECKING:  # At run time, these names come from the loop below.
    from ops import integrations as integrations
    from ops.activation import swiglu as swiglu
    from ops.block_gemm import gemm_fp8_block as gemm_fp8_block
    from ops.gemm import gemm_bf16_fp32 as gemm_bf16_fp32
    from ops.grouped import grouped_gemm as grouped_gemm
    from ops.indexer import indexer_cache_write as indexer_cache_write
    from ops.indexer import indexer_logits as indexer_logits
    from ops.markov import MarkovStep as MarkovStep
    from ops.markov import markov_greedy_step as markov_greedy_step
    from ops.mhc import MhcPostPre as MhcPostPre
    from ops.mhc import MhcPre as MhcPre
    from ops.mhc import hc_combine as hc_combine
    from ops.mhc import hc_head as hc_head
    from ops.mhc import mhc_post as mhc_post
    from ops.mhc import mhc_post_pre as mhc_post_pre
    from ops.mhc import mhc_pre as mhc_pre
    from ops.mla import mla_decode as mla_decode
    from ops.norm import AddRmsNorm as AddRmsNorm
    from ops.norm import add_rms_norm as add_rms_norm
    from ops.norm import rms_norm as rms_norm
    from ops.quant import QuantFp8 as QuantFp8
    from ops.quant import quant_fp8 as quant_fp8
    from ops.sparse import sparse_cache_write as sparse_cache_write
    from ops.sparse import sparse_mla_decode as sparse_mla_decode
    from ops.splits import GroupedSplits as GroupedSplits
    from ops.splits import grouped_splits as grouped_splits
    from ops.topk import TopK as TopK
    from ops.topk import topk_transform as topk_transform

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
globals().update(_functions, **_result_types)


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the op of this name on the best kernel for these arguments."""
    if type(name) is not str or name not in _functions:
        name = _find_op(name).name
    return _functions[name](*args, **kwargs)


def names() -> list[str]:
    return sorted(_functions)
