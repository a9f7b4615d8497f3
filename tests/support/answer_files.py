"""Writes prompt files and reads answer files."""

import json


def write(path, *lines):
    text = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
    path.write_text(text, "utf-8", newline="")


def answers(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
