"""Turns a name into a Repository: a local folder, or one commit of a model on the hub."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from ftcluster.errors import UserError
from ftcoord.checkpoints.progress import Progress, counter, size_text
from ftcoord.checkpoints.repository import Report, Repository, digest

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_PATIENCE_S = 5  # for the hub's first answer, before the cache is used instead


class _HubDown(Exception):
    pass


def open_repository(name: str, revision: str, report: Report) -> Repository:
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = folder.resolve()
        return Repository(name, folder, _lock_path(f"folder--{digest(str(folder))}"), report)
    if folder.exists():
        raise UserError(f"{name} is a file; name the folder that holds the checkpoint")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f"there is no folder {name}; name a folder, or a hub model as OWNER/NAME")
    with _explained(name, revision):
        return HubRepository(name, revision, report)


class HubRepository(Repository):
    """Files that are already in the Hugging Face cache are used with no lock and no write."""

    def __init__(self, name: str, revision: str, report: Report) -> None:
        storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        self.name, self._revision, self._storage = name, revision, storage
        self._lock, self._report = _lock_path(storage.name), report
        report(f"looking up {name}")
        try:
            self._sizes = self._pin()
        except (httpx2.TransportError, errors.OfflineModeIsEnabled, _HubDown) as error:
            self._sizes = self._pin_cached(error)
        self.names = self._sizes.keys()

    def fetch(self, names: Sequence[str]) -> list[Path]:
        paths = super().fetch(names)
        if not all(path.exists() for path in paths):
            with _explained(self.name, self._revision), self.locked():
                if missing := [name for name in names if not (self.folder / name).exists()]:
                    self._download(missing)
        return paths

    def version(self, files: Sequence[Path]) -> str:
        return f"{self.name}@{self.folder.name}"

    def _pin(self) -> dict[str, int]:
        """Settle on the commit that the revision names now, and return the sizes of its files."""
        try:
            info = hub.model_info(self.name, revision=self._revision, timeout=_PATIENCE_S)
        except errors.HfHubHTTPError as error:
            if (status := error.response.status_code) >= 500 or status == 429:
                raise _HubDown(f"status {status}") from None
            raise
        self.folder = self._cached_folder()
        with suppress(errors.CachedRepoTreeNotFoundError):
            if self.folder.name == info.sha:
                return self._listing()
        with self.locked():  # this records the commit and its listing, for later and offline starts
            folder = hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=["config.*", "tokenizer_config.json"],
                tqdm_class=counter(lambda _: None),
            )
        self.folder = Path(folder)
        return self._listing()

    def _pin_cached(self, trouble: Exception) -> dict[str, int]:
        """With no hub to ask, the cached files are all that there is."""
        why = "HF_HUB_OFFLINE is set"
        if not isinstance(trouble, errors.OfflineModeIsEnabled):
            why = f"the hub cannot be reached ({trouble})"
        self.folder = self._cached_folder()
        if not self.folder.is_dir():
            raise UserError(
                f"{self} is not in the cache at {self._storage.parent}, and {why}; "
                "run `ftcoord fetch` where the hub can be reached, and copy that cache here"
            )
        log.info("%s, so the cached copy of %s is used", why, self)
        return {path.name: path.stat().st_size for path in self.folder.iterdir() if path.exists()}

    def _cached_folder(self) -> Path:
        reference = self._storage / "refs" / self._revision
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        return self._storage / "snapshots" / commit

    def _listing(self) -> dict[str, int]:
        files = hub.get_cached_repo_tree(self.name, revision=self.folder.name)
        return {file.path: file.size for file in files}

    def _download(self, names: list[str]) -> None:
        self._remove_strays()
        total = sum(self._sizes[name] for name in names)
        if total > (free := shutil.disk_usage(self._storage).free):
            raise UserError(
                f"fetching {self} needs {size_text(total)}, and {self._storage.parent} has "
                f"{size_text(free)} free; make room, or set HF_HOME to a larger disk"
            )
        with Progress(f"fetching {self}", total, self._report) as progress:
            download = partial(
                hub.hf_hub_download,
                self.name,
                revision=self.folder.name,
                tqdm_class=counter(progress.advance),
            )
            for name in names:
                try:
                    download(name)
                except FileNotFoundError:  # where locks do nothing: it was taken for a stray
                    download(name)

    def _remove_strays(self) -> None:
        """Delete what killed downloads left. A live one, in any program, holds its file's lock."""
        for stray in self._storage.glob("blobs/*.incomplete"):
            lock = FileLock(self._lock.with_name(f"{stray.name.partition('.')[0]}.lock"), timeout=0)
            with suppress(OSError), lock:
                stray.unlink()


def _lock_path(folder_name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, ".locks", folder_name, "ftcluster.lock")


@contextmanager
def _explained(name: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated; accept its terms on its hub page, and give the coordinator "
            "a token with HF_TOKEN or `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{name} has no revision {revision}; name a branch, tag or commit"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the hub; check the spelling, "
            "or set HF_TOKEN if the model is private"
        ) from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"the hub refused {name} with status {error.response.status_code}; "
            "check the name and HF_TOKEN, or set HF_HUB_OFFLINE=1 to use a cached copy"
        ) from None
    except (OSError, httpx2.HTTPError, RuntimeError) as error:  # the last is how hf_xet fails
        if isinstance(error, OSError) and error.strerror:
            raise UserError(
                f"cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}; "
                "make room, or set HF_HOME to another folder"
            ) from None
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"fetching {name} failed: {cause}; start again to retry") from None
