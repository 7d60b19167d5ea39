import importlib

from stevedore import ExtensionManager

from hal import discovery, lifecycle, logs, memo, platforms, policies, selection, storage
from hal.plans import book
from hal.probe import prober


def forget_everything():
    """As if the process had just started; what is on disk stays."""
    for module in (book, discovery, lifecycle, logs, platforms, policies, prober, selection, storage):
        module.reset()
    memo.forget_choices()
    logs.logger.handlers.clear()
    ExtensionManager.ENTRY_POINT_CACHE.clear()
    importlib.invalidate_caches()
