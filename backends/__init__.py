"""The built-in backends. Each package here is found through its `backend` attribute."""
