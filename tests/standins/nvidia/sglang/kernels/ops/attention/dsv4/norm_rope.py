import torch
from standin_kit import engine_cache, rotary, rows
from standin_kit.library import require, require_contiguous, require_dtype, require_shape

from sglang import library


def _turns(freqs_cis, positions):
    require_dtype(torch.complex64, freqs_cis=freqs_cis)
    require_contiguous(freqs_cis=freqs_cis, positions=positions)
    require(freqs_cis.shape[1] == 32, "static assertion failed: 1 (real, imag) pair per lane")
    return rotary.table_rows(torch.view_as_real(freqs_cis), positions, 64).view(-1, 32, 2).unbind(2)


@library.function
def fused_q_norm_rope(q_input, q_output, eps, freqs_cis, positions):
    """It rounds between the two."""
    require_dtype(q_input.dtype, q_output=q_output)
    require_shape("q_output", q_output, q_input.shape)
    require_contiguous(q_input=q_input[0], q_output=q_output[0])
    normed = rows.rms_norm(q_input, torch.ones(()), eps).to(q_input.dtype)
    q_output.copy_(rotary.turned(normed, *_turns(freqs_cis, positions)))


@library.function
def fused_k_norm_rope_flashmla(kv, kv_weight, eps, freqs_cis, positions, out_loc, kvcache, page_size):
    require_dtype(kv.dtype, kv_weight=kv_weight)
    require_dtype(torch.int32, out_loc=out_loc)
    require_dtype(torch.uint8, kvcache=kvcache)
    require_shape("kv", kv, (len(out_loc), 512))
    require(page_size & (page_size - 1) == 0, "static assertion failed: kPageSize must be a power of 2")
    require(kvcache.stride() == (-(-584 * page_size // 576) * 576, 1), "kvcache: stride mismatch")
    keys = rotary.turned(rows.rms_norm(kv, kv_weight, eps)[:, None], *_turns(freqs_cis, positions))
    engine_cache.write_packed(keys[:, 0], kvcache, out_loc, page_size)


library.hide_missing(globals())
