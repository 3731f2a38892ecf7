"""Commands beyond the everyday ones. Run them as `python -m tools.look` or `fis look`."""
