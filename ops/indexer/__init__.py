"""DeepSeek's indexer."""

from ops.indexer.logits import *
from ops.indexer.prefill import *
from ops.indexer.query import *
from ops.indexer.topk import *
