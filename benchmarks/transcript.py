"""Runs the commands on a page of the manual, and puts what they print and draw back into it.

A command is a line after "$ " in a `console` block. A block with a title is written as that file.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import common

BLOCK = re.compile(r'^```(\w+)(?: title="(.*)")?\n((?:.*\n)*?)```$', re.M)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.M)
PICTURE = re.compile(r"!\[[^\]]*\]\(([^)]+)\)")


def transcribe(block, folder):
    environment = os.environ | {"PUBLIC": str(common.public("").resolve())}
    text = ""
    for command in COMMAND.findall(block):
        script = f"exec 2>&1\n{command}"
        done = subprocess.run(
            ["bash", "-c", script], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        )
        status = f"[exit status {done.returncode}]\n" if done.returncode else ""
        print(said := f"$ {command}\n{done.stdout}{status}", end="", flush=True)
        text += said
    return text


def rewrite(page, folder, only):
    def refreshed(match):
        language, title, block = match.groups()
        if title:
            (folder / title).write_text(block, "utf-8")
        if language != "console" or not re.search(only, block):
            return match[0]
        return f"```console\n{transcribe(block, folder)}```"

    text = BLOCK.sub(refreshed, page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    for link in PICTURE.findall(text):
        if (drawn := folder / Path(link).name).exists():
            shutil.copy(drawn, page.parent / link)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("page", type=Path)
    options.add_argument("--folder", type=Path, help="run there and keep the files")
    options.add_argument("--only", default="", help="only the blocks that match this pattern")
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rewrite(arguments.page, arguments.folder or Path(scratch), arguments.only)
