"""Builds the core as a C user would, with CMake, and then the test programs against it.

Everything runs twice: with the environment's compiler, and with the system's, which pip would use.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from user_shell import USER_ENV, find_compiler, system_cmake, system_compiler

ROOT = Path(__file__).parents[2]
BUILD_SECONDS = 900
CMAKE = shutil.which("cmake")

_SANITIZERS = {"address": "address,undefined", "thread": "thread"}
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=1:detect_stack_use_after_return=1",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1:second_deadlock_stack=1",
}


def pytest_collection_modifyitems(items):
    # Whichever test comes first pays for the build.
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(2 * BUILD_SECONDS))


class Core:
    """The core, installed into `prefix`."""

    def __init__(
        self,
        source: Path,
        folder: Path,
        cmake: str,
        sanitizer: str | None,
        variables: dict[str, str],
    ) -> None:
        self._program = cmake
        self._variables = _SANITIZER_OPTIONS | variables | {"CCACHE_BASEDIR": str(folder)}
        self.sanitizer = sanitizer
        self.prefix = folder / "prefix"
        self._folder = folder
        # These tests bring their own plugins.
        options = ["-DCOMMLIB_UCX=OFF", "-DCOMMLIB_CUDA=OFF"]
        if sanitizer:
            # At -O3 the instrumented core takes many minutes to compile.
            options += [f"-DCOMMLIB_SANITIZE={sanitizer}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
        build = self._cmake(source, folder / "build", *options)
        self.run(self._program, "--install", build, "--prefix", self.prefix)
        (self.library,) = self.prefix.glob("lib*/libcommlib.so")

    def build(self, source: Path) -> Path:
        """Build a CMake project that uses the core, and return the folder with its programs."""
        # These programs take much longer to compile than to run.
        options = [f"-DCMAKE_PREFIX_PATH={self.prefix}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
        if self.sanitizer:
            flags = f"-g -fsanitize={_SANITIZERS[self.sanitizer]}"
            options += [f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_CXX_FLAGS={flags}"]
        return self._cmake(source, self._folder / f"build-{source.name}", *options)

    def run(self, *command: object, seconds: float = 120, env=None, **options) -> str:
        """Return the output of a command, which must succeed."""
        done = subprocess.run(
            [str(word) for word in command],
            capture_output=True,
            text=True,
            timeout=seconds,
            env=self._variables | (env or {}),
            **options,
        )
        if done.returncode != 0:
            pytest.fail(f"status {done.returncode}\n{done.stdout}{done.stderr}", pytrace=False)
        return done.stdout

    def _cmake(self, source: Path, build: Path, *options: str) -> Path:
        ninja = shutil.which("ninja")
        generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []
        self.run(
            self._program,
            *generator,
            "-S",
            source,
            "-B",
            build,
            "-DCMAKE_BUILD_TYPE=Release",
            *options,
        )
        jobs = len(os.sched_getaffinity(0))
        self.run(self._program, "--build", build, "--parallel", jobs, seconds=BUILD_SECONDS)
        return build


# The system's comes first, so that its objects are in the cache when tests/install needs them.
@pytest.fixture(scope="session", params=["system", "environment"])
def core(request, tmp_path_factory):
    sanitizer, folder = request.config.getoption("--sanitize"), tmp_path_factory.mktemp("core")
    source, cmake, variables = ROOT, CMAKE, {"CXX": find_compiler() or "c++", **os.environ}
    if request.param == "system":
        if sanitizer:
            pytest.skip("the sanitizers run with the environment's compiler")
        compiler = os.environ.get("TEST_CXX") or system_compiler()
        if shutil.which(compiler) == shutil.which(variables["CXX"]):
            pytest.skip("the environment has no other compiler than the system's")
        variables = USER_ENV | {"CXX": compiler}
        # With the same layout and CMake, tests/install finds the core in the compiler cache.
        source, cmake = folder, system_cmake() or CMAKE
        shutil.copytree(ROOT / "core", source / "core")
        for name in ("CMakeLists.txt", "pyproject.toml"):
            shutil.copy(ROOT / name, source)
    return Core(source, folder, cmake, sanitizer, variables)


@pytest.fixture(scope="session")
def programs(core):
    return core.build(Path(__file__).parent)


@pytest.fixture(scope="module", params=["shm", "tcp", "mixed"])
def transport(request):
    """Those that need no plugin."""
    return request.param
