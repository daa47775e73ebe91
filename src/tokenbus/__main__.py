"""The entry point of `tokenbus` and `python -m tokenbus`."""

import sys
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from tokenbus.schemas.status import Stage


def main() -> None:
    # The NATS CLI starts `decode` once for each message, so it skips the command line library.
    if sys.argv[1:] == ["decode"]:
        from tokenbus.cli.decode import decode

        decode()
    elif sys.argv[1:2] == ["requirements"]:  # That library may not be installed yet.
        from tokenbus.cli.requirements import requirements

        requirements(sys.argv[2:])
    else:
        from tokenbus.infra.settings import inherited_settings

        if sys.argv[1:2] == ["stage"] and (settings := inherited_settings()):  # Its flags have been read.
            from tokenbus.cli.stage import run_supervised

            run_supervised(cast("Stage", sys.argv[2]), settings)
        else:
            from tokenbus.cli.app import run

            run()


if __name__ == "__main__":
    main()
