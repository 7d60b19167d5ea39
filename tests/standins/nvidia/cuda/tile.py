"""cuTile, which FlashInfer imports only when its quantiser is called. `cuda` stays a namespace package."""
