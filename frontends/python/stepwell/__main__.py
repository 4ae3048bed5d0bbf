"""Runs an unmodified Python program with Stepwell in place of onnxruntime."""

import argparse
import os
import runpy
import shutil
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stepwell", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM", help="a script, or an installed command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments")
    options = parser.parse_args()

    # The variable is for the Python processes that the program starts.
    stand_in = str(Path(__file__).with_name("_standin"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [stand_in, os.getenv("PYTHONPATH")]))
    sys.argv = [options.program, *options.arguments]
    if options.is_module:
        sys.path.insert(0, stand_in)
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        return

    commands = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    script = (
        options.program
        if Path(options.program).exists()
        else shutil.which(options.program, path=commands)
    )
    if script is None:
        parser.error(f"there is no script or command '{options.program}'")
    sys.path[:1] = [str(Path(script).resolve().parent), stand_in]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
