"""Which files of a working folder may leave the machine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from stepscope.api.config_file import as_text

_SECRETS = [
    ".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials",
    ".aws/", ".azure/", ".docker/", ".gnupg/", ".kube/", ".oci/", ".ssh/",
    "id_dsa*", "id_ecdsa*", "id_ed25519*", "id_rsa*", "*.key", "*.p12", "*.pem", "*.pfx",
    "credentials", "*credentials*.json", "service[-_]account*.json", "kaggle.json",
    "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "!credentials/",
]  # fmt: skip
_CLUTTER = [".git", ".cache/", ".*_cache/", ".ipynb_checkpoints/", "__pycache__/"]
_NEVER = GitIgnoreSpec.from_lines([*_SECRETS, *_CLUTTER])

_Rules = list[tuple[Path, GitIgnoreSpec]]


def walk(root: Path, exclude: Sequence[str], *, gitignore: bool) -> Iterator[tuple[str, Path]]:
    """Each file with its relative path, and each link to a folder, which is not followed."""
    root = root.resolve()
    excluded = GitIgnoreSpec.from_lines(exclude)

    def below(folder: Path, rules: _Rules) -> Iterator[tuple[str, Path]]:
        rules = rules + _rules_in(folder) if gitignore else rules
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            with suppress(FileNotFoundError):  # a job deletes its old checkpoints
                path, slash = Path(entry.path), "/" if entry.is_dir() else ""
                name = path.relative_to(root).as_posix()
                if excluded.match_file(name + slash) or _is_ignored(path, slash, rules):
                    continue
                if _NEVER.match_file(name + slash) or (entry.is_symlink() and _is_secret(path)):
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    if slash or entry.is_file():
                        yield name, path
                elif not any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
                    yield from below(path, rules)

    return below(root, _rules_above(root) if gitignore else [])


def _is_secret(link: Path) -> bool:
    return _NEVER.match_file("/".join(link.resolve().parts[-2:]))


def _rules_in(folder: Path) -> _Rules:
    files = [folder / ".git" / "info" / "exclude", folder / ".gitignore"]
    texts = (as_text(each.read_bytes(), "replace") for each in files if each.is_file())
    return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _rules_above(root: Path) -> _Rules:
    """Those of the repository that the folder is in, unless they ignore the whole of it."""
    for depth, top in enumerate([root, *root.parents]):
        if (top / ".git").exists():
            rules = [rule for each in reversed(root.parents[:depth]) for rule in _rules_in(each)]
            return [] if _is_ignored(root, "/", rules) else rules
    return []


def _is_ignored(path: Path, slash: str, rules: _Rules) -> bool:
    """As in git, the nearest file that has an opinion decides."""
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + slash).include
        if verdict is not None:
            return verdict
    return False
