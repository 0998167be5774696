"""`python -m kvrelay` is the `kvrelay` command."""

from kvrelay.cli.main import main

if __name__ == "__main__":
    main()
