"""Puts the program into the wheel: the static one that $TCMU_MEM_STATIC names, or one that cargo builds."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def build_program(project: Path) -> str:
    if not shutil.which("cargo"):
        raise RuntimeError("building tcmu-mem from source needs Rust's cargo on PATH; install that, or a wheel")
    command = ["cargo", "build", "--locked", "--release", "--bin=tcmu-mem", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=project, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return next(str(path) for message in messages if (path := json.loads(message).get("executable")))


class Program(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        static, machine = os.environ.get("TCMU_MEM_STATIC"), platform.machine()
        program = static or build_program(Path(self.root).parents[1])
        platforms = f"manylinux_2_17_{machine}.musllinux_1_1_{machine}" if static else f"linux_{machine}"
        build_data.update(pure_python=False, tag=f"py3-none-{platforms}", shared_scripts={program: "tcmu-mem"})
