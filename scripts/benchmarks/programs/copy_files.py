"""Runs in the sandbox: copies /in to /out, and prints the number of files."""

from pathlib import Path

count = 0
for folder in Path("/in").iterdir():
    Path("/out", folder.name).mkdir()
    for file in folder.iterdir():
        Path("/out", folder.name, file.name).write_bytes(file.read_bytes())
        count += 1
print(count)
