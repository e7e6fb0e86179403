"""Builds the extension module. Everything else is in pyproject.toml."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# One wheel serves Python 3.11 and later. Free-threaded Pythons have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")]
if STABLE_ABI:
    MACROS.append(("Py_LIMITED_API", "0x030B0000"))


def compile_flags(source: str, msvc: bool) -> list[str]:
    """Return the options for one C file. They come last, so CFLAGS cannot undo them."""
    prefix = Path(source).stem.partition("_")[0]  # an instruction set, or "" for Cython's output
    if msvc:
        # Other compilers get their target from a pragma. /GL could leak it into baseline code.
        target = [f"/arch:{prefix.upper()}"] if prefix in ("avx2", "avx512") else []
        return ["/O2", "/GL-", "/std:c11", "/utf-8", *target]
    # Wrappers and fallback kernels are kept small. Only explicit FMAs are wanted, so that a sum
    # has the same bits in every copy of a loop.
    level = {"": "-O2", "scalar": "-Os"}.get(prefix, "-O3")
    # The kernels' unwind tables would serve only a debugger.
    small = ["-g0", *["-fno-asynchronous-unwind-tables"] * (Path(source).parent.name == "isa")]
    return [level, *small, "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]


def files(*patterns: str) -> list[str]:
    """List the files of the C library that match."""
    root = Path("include/cfund")
    return sorted(path.as_posix() for pattern in patterns for path in root.glob(pattern))


class BuildExtensions(build_ext):
    """Sets the optimisation flags, and compiles the instruction sets side by side."""

    def build_extensions(self) -> None:
        """Build the module."""
        compiler = self.compiler
        msvc = compiler.compiler_type == "msvc"
        for extension in self.extensions:
            extension.libraries = [] if msvc else ["m", "pthread"]
            extension.extra_link_args = [] if msvc else ["-Wl,-x"]  # no local symbols
        if msvc and not compiler.initialized:
            compiler.initialize()

        compile_in_turn = compiler.compile

        def compile_one(source: str, options: dict[str, object]) -> str:
            flags = compile_flags(source, msvc)
            return compile_in_turn([source], **options | {"extra_postargs": flags})[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:

            def compile_together(sources: list[str], **options: object) -> list[str]:
                return list(pool.map(lambda one: compile_one(one, options), sources))

            compiler.compile = compile_together
            super().build_extensions()


class BuildPackage(build_py):
    """Ships the C library inside the package, where cfund.get_include() looks for it."""

    def run(self) -> None:
        """Copy the package's files."""
        super().run()
        if not self.editable_mode:
            self.copy_tree("include", os.path.join(self.build_lib, "cfund", "include"))


extension = Extension(
    "cfund._native._cfund_core",
    sources=["src/cfund/_native/_cfund_core.pyx", *files("**/*.c")],
    depends=["include/cfund.h", *files("**/*.h")],
    include_dirs=["include", numpy.get_include()],
    define_macros=MACROS,
    py_limited_api=STABLE_ABI,
)

setup(
    ext_modules=cythonize([extension], build_dir="build/cython", include_path=["src"]),
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildPackage},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
