from standin_kit.library import is_newer, require

require(is_newer("sglang"), f"No module named {__name__!r}", lambda text: ModuleNotFoundError(text, name=__name__))
