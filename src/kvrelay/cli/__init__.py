"""The command line. It checks the options, and leaves the work to the other packages."""
