"""Generated worlds, their tiny models, and the warm starts that the `:demo` recipes name."""
