"""Student models: tower types, presets, pruning and serialization."""
