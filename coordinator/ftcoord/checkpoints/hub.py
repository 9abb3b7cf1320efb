"""Turns a name into a Repository: a local folder, or one commit of a model on the hub."""

import io
import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx2
import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from ftcluster.errors import UserError
from ftcluster.paths import expand_home
from ftcluster.sizes import format_bytes
from ftcoord.checkpoints.outages import HubDown
from ftcoord.checkpoints.progress import Progress, counter
from ftcoord.checkpoints.repository import Report, Repository, digest, names_in
from ftcoord.config import split_choice

log = logging.getLogger(__name__)

# For the hub's first answer: with a cached copy to use instead, and with none.
_PATIENCE_S, _LONG_PATIENCE_S = 10, max(60, constants.HF_HUB_DOWNLOAD_TIMEOUT)
_BUSY = (408, 429)
_UNSENDABLE = (httpx2.UnsupportedProtocol, httpx2.LocalProtocolError)
_NOT_THE_HUB = "something else answers in its place, such as a proxy"


def open_repository(name: str, revision: str, report: Report) -> Repository:
    """`name` is as a Config holds it: an absolute path or a hub name, and perhaps `:CHOICE`."""
    source, choice = split_choice(name)
    if not Path(source).is_absolute():
        if constants.HF_HUB_CACHE.startswith("~"):  # the hub's client would make a folder so named
            raise UserError(f"this user has no home in which to keep {source}; set HF_HOME")
        with _explained(source, revision):
            return HubRepository(source, revision, report, choice)
    folder = Path(source)
    if folder.is_file():  # not resolved: its other parts lie beside the link
        source, folder, choice = str(folder.parent), folder.parent, folder.name
    folder = folder.resolve()
    return Repository(source, folder, _lock_path(f"folder--{digest(str(folder))}"), report, choice)


class HubRepository(Repository):
    """Files that are already in the Hugging Face cache are used with no lock and no write."""

    immutable = True  # where locks do nothing, a slower download replaces a file that is in use

    def __init__(self, name: str, revision: str, report: Report, choice: str | None) -> None:
        storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        self.name, self._revision, self._storage = name, revision, storage
        self._lock, self._report = _lock_path(storage.name), report
        self._reference = storage / "refs" / revision  # holds the commit that it last named
        self.choice = choice
        self._offline = False
        self._outage: str | None = None  # why the hub is not used, if that may pass
        report(f"looking up {name}")
        try:
            self._pin()
        except errors.OfflineModeIsEnabled:
            self._pin_cached("HF_HUB_OFFLINE is set")
        except _UNSENDABLE:
            self._pin_cached("HF_ENDPOINT or HF_TOKEN is malformed")
        except (OSError, httpx2.HTTPError) as error:
            if not (trouble := _passing(error)):
                raise
            self._outage = f"the hub cannot be reached ({trouble})"
            self._pin_cached(self._outage)

    def __str__(self) -> str:
        return f"the cached copy of {self.name}" if self._offline else self.name

    def lacking(self, what: str, cure: str) -> Exception:
        if self._outage:
            return HubDown(f"{self} {what}, and {self._outage}")
        return super().lacking(what, cure)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        paths = super().fetch(names)
        if not all(path.exists() for path in paths):
            with _explained(self.name, self._revision), self.locked():
                if missing := [name for name in names if not (self.folder / name).exists()]:
                    self._download(missing)
        return paths

    @contextmanager
    def peek(self, name: str, most_bytes: int) -> Iterator[tuple[IO[bytes], int]]:
        if (self.folder / name).exists():
            with super().peek(name, most_bytes) as opened:
                yield opened
            return
        self._report(f"reading the header of {name}")
        url = hub.hf_hub_url(self.name, name, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{most_bytes - 1}"}
        with (
            _explained(self.name, self._revision),
            http_stream_backoff("GET", url, headers=headers, timeout=_LONG_PATIENCE_S) as response,
        ):
            hf_raise_for_status(response)
            if _is_web_page(response):
                raise ConnectionError(_NOT_THE_HUB)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            size = size or response.headers.get("Content-Length", "")
            if not size.isdecimal():
                raise UserError(f"the hub does not say how large {self.label(name)} is")
            yield io.BufferedReader(_Chunks(response.iter_bytes())), int(size)

    def label(self, name: str) -> str:
        return f"{self.name}/{name}"

    def keep(self) -> None:
        if self._cached_folder() == self.folder:
            return
        temporary = self._reference.with_name(f"{self._reference.name}.{secrets.token_hex(4)}.tmp")
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(self.folder.name)
            temporary.replace(self._reference)
        except OSError as error:
            log.warning("cannot write %s for offline starts: %s", self._reference, error.strerror)

    def version(self, files: Sequence[Path]) -> str:
        """A cached file is blobs/HASH, or else COMMIT/NAME. So a new README changes nothing."""
        return repr([path.parts[-2:] for path in files])

    def _pin(self) -> None:
        """Settle on the commit that the revision names now."""
        patience_s = _PATIENCE_S if self._cached_folder().is_dir() else _LONG_PATIENCE_S
        try:
            info = hub.model_info(self.name, revision=self._revision, timeout=patience_s)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise ConnectionError(_NOT_THE_HUB) from None
        if not info.sha:
            raise ConnectionError(_NOT_THE_HUB)
        self.folder = self._storage / "snapshots" / info.sha
        self.names = {file.rfilename for file in info.siblings or ()}

    def _pin_cached(self, why: str) -> None:
        """With no hub to ask, the cached files are all that there is."""
        self.folder = self._cached_folder()
        self.names = names_in(self.folder) if self.folder.is_dir() else set()
        if not any((self.choice or "").lower() in name.lower() for name in self.names):
            failure = HubDown if self._outage else UserError
            raise failure(
                f"{self} is not in the cache at {self._storage.parent}, and {why}; for a host with "
                "no hub, run `ftcoord fetch` where the hub can be reached, and copy that cache here"
            )
        self._offline = True
        log.info("%s, so %s is used", why, self)

    def _cached_folder(self) -> Path:
        reference = self._reference
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        return self._storage / "snapshots" / commit

    def _download(self, names: list[str]) -> None:
        self._remove_strays()
        commit = self.folder.name
        files = [hub.hf_hub_download(self.name, n, revision=commit, dry_run=True) for n in names]
        total = sum(file.file_size or 0 for file in files if file.will_download)
        self._storage.mkdir(parents=True, exist_ok=True)
        if total > (free := shutil.disk_usage(self._storage).free):
            raise UserError(
                f"fetching {self} needs {format_bytes(total)}, and {self._storage.parent} has "
                f"{format_bytes(free)} free; make room, or set HF_HOME to a larger disk"
            )
        title = f"fetching {names[0] if len(names) == 1 else f'{len(names)} files'} of {self}"
        with Progress(title, total, self._report) as progress:
            for name in names:
                self._download_file(name, progress)

    def _download_file(self, name: str, progress: Progress) -> None:
        while True:
            try:
                bar = counter(progress.advance)
                hub.hf_hub_download(self.name, name, revision=self.folder.name, tqdm_class=bar)
                return
            except FileNotFoundError as error:
                # Where locks do nothing, each later starter may take this download for a stray.
                if not str(error.filename).endswith(".incomplete"):
                    raise

    def _remove_strays(self) -> None:
        """Delete what killed downloads left. A live one, in any program, holds its file's lock."""
        for stray in self._storage.glob("blobs/*.incomplete"):
            lock = FileLock(self._lock.with_name(f"{stray.name.partition('.')[0]}.lock"), timeout=0)
            with suppress(OSError), lock:
                stray.unlink()


class _Chunks(io.RawIOBase):
    """A response's body as a stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        size = min(len(buffer), len(chunk))
        buffer[:size], self._rest = chunk[:size], chunk[size:]
        return size


def _lock_path(folder_name: str) -> Path:
    return expand_home(constants.HF_HUB_CACHE) / ".locks" / folder_name / "ftcluster.lock"


@contextmanager
def _explained(name: str, revision: str) -> Iterator[None]:
    """Every failure of the hub's client is a trouble that may pass, or a user's mistake."""
    try:
        yield
    # hf_xet fails with a RuntimeError.
    except (OSError, httpx2.HTTPError, RuntimeError, errors.HFValidationError) as error:
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError):
            cause = error.__cause__ or error  # the request that failed
        if trouble := _passing(cause):
            raise HubDown(f"fetching {name} failed ({trouble})") from None
        raise UserError(_mistake(cause, name, revision)) from None


def _passing(error: BaseException) -> str | None:
    """What went wrong, if the same request may work later."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status >= 500 or status in _BUSY:
            return f"status {status}"
        return f"status {status}: {_NOT_THE_HUB}" if _is_web_page(error.response) else None
    if isinstance(error, OSError) and error.strerror:
        return None  # the disk
    if isinstance(error, errors.HFValidationError):
        return None
    return str(error).partition("\n")[0] or type(error).__name__


def _is_web_page(response: httpx2.Response) -> bool:
    """The hub's own refusals have a code."""
    is_html = response.headers.get("Content-Type", "").startswith("text/html")
    return is_html and "X-Error-Code" not in response.headers


def _mistake(error: BaseException, name: str, revision: str) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{name} is gated; accept its terms on its hub page, and give the coordinator "
                "a token with HF_TOKEN or `hf auth login`"
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision}; name a branch, tag or commit"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{name} is neither a folder nor a model on the hub; check the spelling, "
                "or set HF_TOKEN if the model is private"
            )
        case errors.HfHubHTTPError():
            return (
                f"the hub refused {name} with status {error.response.status_code}; "
                "check the name and HF_TOKEN, or set HF_HUB_OFFLINE=1 to use a cached copy"
            )
    reason = error.strerror if isinstance(error, OSError) else error
    return (
        f"cannot store {name} in {constants.HF_HUB_CACHE}: {reason}; "
        "make room, or set HF_HOME to another folder"
    )
