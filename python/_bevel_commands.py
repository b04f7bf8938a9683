"""The wheel's two commands. They lie outside the package, whose import would load NumPy."""

import os
import sys

_PREFIX = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bevel")


def run() -> None:
    """``bevel``: hands over to the program itself, which lies beside its library."""
    import signal

    if sys.platform == "win32":  # where exec would return to the shell at once
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too
        sys.exit(subprocess.call([os.path.join(_PREFIX, "bevel.exe"), *sys.argv[1:]]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(_PREFIX, "bin", "bevel"), sys.argv)


def configure() -> None:
    """``bevel-config``: tells a C build where the headers and the library are."""
    import argparse

    lib = os.path.join(_PREFIX, "lib")
    rpath = "" if sys.platform == "win32" else f" -Wl,-rpath,{lib}"
    answers = {
        "--cflags": ("the compiler's flags", f"-I{os.path.join(_PREFIX, 'include')}"),
        "--libs": ("the linker's flags", f"-L{lib} -lbevel{rpath}"),
        "--prefix": ("the folder of include/ and lib/, for CMAKE_PREFIX_PATH", _PREFIX),
        "--pkgconfigdir": ("the folder for PKG_CONFIG_PATH", os.path.join(lib, "pkgconfig")),
        "--cmakedir": ("the folder for bevel_DIR", os.path.join(lib, "cmake", "bevel")),
    }
    parser = argparse.ArgumentParser("bevel-config", description="Where Bevel's C library is.")
    for option, (meaning, answer) in answers.items():
        parser.add_argument(option, action="append_const", const=answer, dest="asked", help=meaning)
    asked = parser.parse_args().asked
    print(" ".join(asked) if asked else "\n".join(f"{o:15}{a}" for o, (_, a) in answers.items()))
