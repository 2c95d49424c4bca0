"""The typed sections of a recipe. Each field's docstring is its help on the command line."""
