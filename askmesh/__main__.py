"""`python -m askmesh`."""

from askmesh.cli.main import main

main()
