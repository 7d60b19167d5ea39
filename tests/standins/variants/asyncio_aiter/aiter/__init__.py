"""The public names of PyPI's `aiter`, an unrelated library of asynchronous iterators."""

__version__ = "0.13.20191203"


def _not_a_kernel(*args, **kwargs):
    raise NotImplementedError("the stand-in has only the names")


active_aiter = aiter_forker = aiter_to_iter = azip = flatten_aiter = gated_aiter = _not_a_kernel
iter_to_aiter = join_aiters = map_aiter = map_filter_aiter = preload_aiter = _not_a_kernel
push_aiter = sharable_aiter = stoppable_aiter = _not_a_kernel

__all__ = [name for name in dir() if not name.startswith("_")]
