"""One module for each value of `--export.extras`. `registry.FORMATS` lists them."""
