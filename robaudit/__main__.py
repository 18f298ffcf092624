"""`python -m robaudit`."""

from robaudit.cli import main

if __name__ == "__main__":
    main()
