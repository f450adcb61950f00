"""The main module of a probe's process: MODULE FUNCTION ARGUMENTS, the last in JSON."""

import faulthandler
import importlib
import json
import signal
import sys
import traceback

from gpucheck import probe


def main() -> int:
    # A crash, or the runner's SIGTERM at the time limit, leaves each thread's stack in the log.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    module, function, arguments = sys.argv[1:]
    try:
        getattr(importlib.import_module(module), function)(*json.loads(arguments))
    except probe.SkipError as cause:
        probe.emit("reason", "reason", str(cause))
        return probe.SKIPPED
    except Exception as cause:  # noqa: BLE001 - whatever a framework raises is the finding
        traceback.print_exc()
        kind = "" if isinstance(cause, AssertionError) else f"{type(cause).__name__}: "
        probe.emit("reason", "reason", kind + " ".join(str(cause).split())[:300])
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
