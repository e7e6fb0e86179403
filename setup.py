"""Builds the extension modules. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Each module links the entry points that it wraps. They reach the kernels and the thread pool
# through the context, which _cfund_core owns.
C_SOURCES = {
    "_cfund_core": ["runtime/*.c", "runtime/isa/*.c", "api/copy.c"],
    "_layers": ["api/layers/*.c"],
    "_conv": ["api/conv*.c"],
    "_recurrent": ["api/recurrent.c"],
    "_training": ["api/training.c"],
    "_signal": ["api/signal.c"],
}


def files(*patterns: str) -> list[str]:
    """List the files of the C library that match."""
    root = Path("include/cfund")
    return sorted(path.as_posix() for pattern in patterns for path in root.glob(pattern))


class BuildExtensions(build_ext):
    """Sets the optimisation flags, and compiles the instruction sets side by side."""

    def build_extensions(self) -> None:
        """Build every module."""
        compiler = self.compiler
        msvc = compiler.compiler_type == "msvc"
        # CFLAGS can replace Python's own -O3. MSVC's /GL can leak AVX into baseline code. Only
        # explicit FMAs are wanted, so that a sum has the same bits in every copy of a loop.
        flags = ["/O2", "/GL-"] if msvc else ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]
        for extension in self.extensions:
            extension.extra_compile_args = flags
            extension.libraries = [] if msvc else ["m", "pthread"]
        if msvc and not compiler.initialized:
            compiler.initialize()

        compile_in_turn = compiler.compile
        with ThreadPoolExecutor(os.cpu_count()) as pool:

            def compile_together(sources: list[str], **options: object) -> list[str]:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

            compiler.compile = compile_together
            super().build_extensions()


extensions = [
    Extension(
        f"cfund.{name}",
        sources=[f"src/cfund/{name}.pyx", *files(*patterns)],
        depends=["include/cfund.h", *files("**/*.h")],
        include_dirs=["include", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
    )
    for name, patterns in C_SOURCES.items()
]

setup(
    ext_modules=cythonize(extensions, build_dir="build/cython", include_path=["src"]),
    cmdclass={"build_ext": BuildExtensions},
)
