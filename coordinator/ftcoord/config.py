"""The keys of cluster.yaml: their types, their defaults and the rules between them.

Values may arrive as text, and are converted here. A relative path counts from the folder that
the validation context gives for its key, and otherwise from the working directory.
"""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.paths import default_cache_dir
from ftcluster.security import Tls, check_secrets
from ftcluster.spec import Quantization


class ConflictError(ValueError):
    """A value that is wrong only beside another. `key` is the one to point at."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _absolute(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get(info.field_name, Path.cwd())
    # Path.expanduser raises on an unknown user, and Path.resolve would pin a symbolic link.
    return Path(folder, os.path.expanduser(path)).absolute()  # noqa: PTH111


def split_choice(source: str) -> tuple[str, str | None]:
    """ORG/REPO:Q4_K_M or FOLDER:Q4_K_M, as its two parts."""
    whole = Path(source).is_absolute() and os.path.exists(source)  # noqa: PTH110
    place, colon, choice = source.rpartition(":")
    return (place, choice) if colon and place and not whole else (source, None)


def _path_or_hub_name(text: str, info: ValidationInfo) -> str:
    # Path's own tests raise on a long or forbidden name.
    is_folder, is_file = os.path.isdir, os.path.isfile
    path, (place, choice) = _absolute(Path(text), info), split_choice(text)
    is_gguf = place.lower().endswith(".gguf")
    is_path = place.startswith((".", "/", "~")) or place.count("/") > 1
    if is_folder(path) or (is_file(path) and (is_path or text.lower().endswith(".gguf"))):
        return str(path)
    if choice and is_folder(folder := _absolute(Path(place), info)):
        return f"{folder}:{choice}"
    if is_gguf and is_folder(path.parent):
        raise ValueError(f"there is no file {path}")
    if is_path:
        raise ValueError(
            f"there is no folder or file {path}; give one, or a hub name like org/model"
        )
    return text


def _address(value: object) -> Address:
    try:
        return Address.parse(str(value))
    except UserError as error:
        raise ValueError(str(error)) from None


def _secret(text: str) -> str:
    try:
        check_secrets([text])
    except UserError as error:
        raise ValueError(str(error)) from None
    return text


def _origin(text: str) -> str:
    """As a browser writes it in the Origin header."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#*@,]+", origin):
        raise ValueError(
            f"{text!r} is not a web origin: write SCHEME://HOST[:PORT] with no path, "
            "as in https://chat.example.com, or * for all"
        )
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)


def _memory(size: int) -> int:
    if size < 1 << 20:
        raise ValueError("write auto, or an amount of at least 1MiB, as in 2GiB")
    return size


T = TypeVar("T")
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]
Text = Annotated[str, Field(min_length=1)]
Source = Annotated[Text, AfterValidator(_path_or_hub_name)]
AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
Listener = Annotated[Address, PlainValidator(_address)]
Secret = Annotated[str, AfterValidator(_secret)]
Origin = Annotated[str, AfterValidator(_origin)]
Memory = Annotated[ByteSize, AfterValidator(_memory)]
OrAuto = Annotated[T | None, BeforeValidator(lambda v: None if v == "auto" else v)]
Seconds = Annotated[float, Field(gt=0, le=86_400, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class ManualStage(Section):
    workers: OneOrMore[Text]
    layers: PositiveInt


class RayConfig(Section):
    address: Text = "auto"
    workers: PositiveInt
    device: Literal["auto", "gpu", "cpu"] = "auto"
    cpus: PositiveInt | None = None


class TlsFiles(Section):
    cert: AbsolutePath
    key: AbsolutePath
    ca: AbsolutePath | None = None


def _tls(value: object, info: ValidationInfo) -> Tls:
    if isinstance(value, Tls):
        return value
    return Tls(**dict(TlsFiles.model_validate(value, context=info.context)))


def _stages(value: object) -> Literal["auto"] | int | tuple[ManualStage, ...]:
    # A union would report one error for each of the three forms.
    if value == "auto":
        return "auto"
    if isinstance(value, list | tuple) and value:
        return TypeAdapter(tuple[ManualStage, ...]).validate_python(value)
    if str(value).isdecimal() and int(str(value)) > 0:
        return int(str(value))
    raise ValueError("write auto, a number from 1, or a list of {workers: [NAME], layers: N}")


def _replicas(value: object) -> Literal["auto"] | int:
    if value == "auto":
        return "auto"
    if str(value).isdecimal() and int(str(value)) > 0:
        return int(str(value))
    raise ValueError("write auto, or a number from 1")


def _mirror(value: object) -> Literal["auto"] | bool:
    if value == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("write auto, true or false") from None


class Config(Section):
    """A cluster's settings. docs/configuration.md explains each."""

    model: Source
    revision: Text = "main"
    tokenizer: Source = Field(default_factory=lambda valid: valid.get("model", ""))
    draft_model: Source | None = None
    chat_template: AbsolutePath | None = None
    aliases: OneOrMore[Text] = ()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Quantization = "none"
    trust_remote_code: bool = False
    cache_dir: AbsolutePath = Field(default_factory=default_cache_dir)

    listen: Listener = Address("127.0.0.1", 8001)
    http: Listener | None = Address("127.0.0.1", 8000)
    cluster_listen: Listener = Address("127.0.0.1", 8100)

    stages: Annotated[Literal["auto"] | int | tuple[ManualStage, ...], PlainValidator(_stages)] = (
        "auto"
    )
    replicas: Annotated[Literal["auto"] | int, PlainValidator(_replicas)] = 1
    tensor_parallel: PositiveInt = 1
    local_workers: NonNegativeInt = 0
    ray: RayConfig | None = None

    max_context: OrAuto[Annotated[int, Field(ge=2)]] = None
    kv_cache_tokens: PositiveInt | None = None
    max_running: PositiveInt = 256
    max_queued: NonNegativeInt = 1024
    max_client_memory: OrAuto[Memory] = None
    client_timeout_s: Seconds = 90  # longer than clients and proxies keep an idle connection
    prefix_cache: bool = True
    speculation: bool = True
    kv_mirror: Annotated[Literal["auto"] | bool, PlainValidator(_mirror)] = "auto"
    kv_mirror_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    failure_timeout_s: Seconds = 5
    recovery_timeout_s: Seconds = 120

    cluster_token: Secret | None = Field(default=None, repr=False)
    api_keys: OneOrMore[Secret] = Field(default=(), repr=False)
    allow_anonymous: bool = False
    cors_origins: OneOrMore[Origin] = ()
    tls: Annotated[Tls, PlainValidator(_tls)] | None = None

    _name: str = PrivateAttr()

    @property
    def name(self) -> str:
        """The model as the user wrote it, which is the name that it is served under."""
        return self._name

    @model_validator(mode="wrap")
    @classmethod
    def _keep_name(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        config = validate(values)
        if isinstance(values, dict):
            config._name = values["model"]
        return config

    @model_validator(mode="after")
    def _check_secrets_guard_open_ports(self) -> Self:
        if not (self.cluster_listen.is_loopback or self.cluster_token):
            raise ConflictError(
                "cluster_listen",
                f"other hosts can reach {self.cluster_listen}, so workers need a secret: "
                "set FT_CLUSTER_TOKEN, or cluster_token in the file",
            )
        for key, address in (("listen", self.listen), ("http", self.http)):
            if address and not (address.is_loopback or self.api_keys or self.allow_anonymous):
                raise ConflictError(
                    key,
                    f"other hosts can reach {address}, so clients need a secret: set FT_API_KEY, "
                    "or api_keys in the file, or admit everybody with allow_anonymous: true",
                )
        if self.cluster_token in self.api_keys:
            raise ConflictError(
                "api_keys",
                "one is the same as the cluster token, so a client could join as a worker: "
                "use different secrets",
            )
        return self

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.ray and self.local_workers:
            raise ConflictError("local_workers", "ray starts the workers: remove one of the two")
        if not isinstance(self.stages, tuple):
            return self
        if self.replicas != 1:
            raise ConflictError(
                "replicas", "a list in stages names one pipeline: make stages auto or a number"
            )
        for index, stage in enumerate(self.stages):
            if len(stage.workers) != self.tensor_parallel:
                raise ConflictError(
                    "stages",
                    f"stage {index} lists {len(stage.workers)} workers, but tensor_parallel is "
                    f"{self.tensor_parallel}: list that many in every stage",
                )
        name, count = Counter(w for stage in self.stages for w in stage.workers).most_common(1)[0]
        if count > 1:
            raise ConflictError("stages", f"{name!r} is listed {count} times: list a worker once")
        return self

    @model_validator(mode="after")
    def _check_draft_is_used(self) -> Self:
        if self.draft_model and not self.speculation:
            raise ConflictError(
                "draft_model",
                "speculation is false, so it would not be used: remove one of the two",
            )
        return self

    @model_validator(mode="after")
    def _check_context_fits(self) -> Self:
        if self.max_context and self.kv_cache_tokens and self.max_context > self.kv_cache_tokens:
            raise ConflictError(
                "max_context",
                f"{self.max_context} tokens do not fit in kv_cache_tokens "
                f"({self.kv_cache_tokens}): lower the one or raise the other",
            )
        return self
