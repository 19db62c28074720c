"""`python -m coexist`."""

from coexist.cli.main import main

main()
