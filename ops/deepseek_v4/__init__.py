"""DeepSeek-V4 from ops alone. docs/deepseek-v4.md describes it."""

from ops.deepseek_v4.batch import Batch, PageTable, PageTables
from ops.deepseek_v4.caches import CompressorCaches, LayerCaches, Pages
from ops.deepseek_v4.config import CheckpointError, Config
from ops.deepseek_v4.layer import Layer
from ops.deepseek_v4.loading import load
from ops.deepseek_v4.model import OPS, Model
from ops.deepseek_v4.random_checkpoint import write_random_checkpoint
from ops.deepseek_v4.runner import Runner

__all__ = [
    "OPS",
    "Batch",
    "CheckpointError",
    "CompressorCaches",
    "Config",
    "Layer",
    "LayerCaches",
    "Model",
    "PageTable",
    "PageTables",
    "Pages",
    "Runner",
    "load",
    "write_random_checkpoint",
]
