"""The public functions, one for each command. They import heavy libraries late, so that bad input fails quickly."""
