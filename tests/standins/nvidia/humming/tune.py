from standin_kit.library import require


def get_heuristics_config(layer_config, shape_m=None, use_batch_invariant=False, gemm_type="dense", device=None):
    """A tile's height need be no power of two, nor the same for a layer's two GEMMs."""
    require(gemm_type == "indexed" and shape_m, "the stand-in has one indexed GEMM at a time", NotImplementedError)
    height = 24 if layer_config.shape_n > layer_config.shape_k else 8
    return {"block_shape": (height, 128, 128), "use_stream_k": not use_batch_invariant, "use_pdl": True}
