"""The entry point of `python -m clip_distill`."""

from clip_distill.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
