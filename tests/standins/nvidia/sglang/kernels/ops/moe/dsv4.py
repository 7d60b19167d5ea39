from standin_kit import routing

from sglang import library

hash_topk = library.function(routing.hash_topk)
library.hide_missing(globals())
