"""Reading a text file however it was saved."""

from pathlib import Path

import chardet


def read_text(path: Path | None) -> str:
    """The text, with newlines for line ends. Without a path, Python's own help topics."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    data = path.read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not text in any encoding that could be recognised")
    return path.read_text(encoding, errors="replace")
