"""Persistent deploy state: the selected product, and the models deployed over configured ones."""

import errno
import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from edge_runtime.backends.base import BackendName
from edge_runtime.common.files import compute_digest, decode_versioned, write_atomically
from edge_runtime.errors import UserError
from edge_runtime.model.model_file import Model, compute_graph_digest, load_model
from edge_runtime.model.variants import load_variant

log = logging.getLogger(__name__)

FORMAT = 1
MAX_HISTORY_LENGTH = 10
PADDING_BYTES = 1024
"""Trailing spaces in deployments.json, so that it can be overwritten on a full disk."""

Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")]
History = list[Digest | None]
"""Model digests, the running one last. None stands for collecting without a model."""


class _Deployment(msgspec.Struct, frozen=True):
    configured: str
    """The digests of the configured model's path and content at the first deploy."""
    models: Annotated[History, msgspec.Meta(min_length=1)]
    withdrawn: list[Digest] = []
    """Models that were rolled back, which a restart must not deploy again."""


class _Origin(msgspec.Struct, frozen=True):
    path: str
    """The directory or file that was deployed."""
    network: str
    """The digest of its graph, which a recalibration does not change."""


class _DeploymentsFile(msgspec.Struct, frozen=True):
    format: int = FORMAT
    selected: str | None = None
    products: dict[str, _Deployment] = {}
    origins: dict[Digest, _Origin] = {}


class Deployments:
    """A `key` is a product's name, or empty, followed by `/<camera>` for a named camera."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._path, self._model_directory = directory / "deployments.json", directory / "models"
        self._remedy = f"Delete {self._path} to start with the configured model, and deploy again."
        self._lock = threading.Lock()
        try:
            content = self._path.read_bytes()
            self._file = decode_versioned(content, _DeploymentsFile, FORMAT, f"{self._path} has")
        except FileNotFoundError:
            self._file = _DeploymentsFile()
        except msgspec.DecodeError as error:
            raise UserError(f"{self._path} is corrupt. {self._remedy}") from error
        self._origins = dict(self._file.origins)

    @property
    def selected(self) -> str | None:
        return self._file.selected

    def select_product(self, product: str) -> None:
        with self._lock:
            self._write_file(msgspec.structs.replace(self._file, selected=product))

    def get_history(self, key: str, configured: str) -> History:
        """Return the models deployed over `configured`, or an empty list."""
        deployment = self._file.products.get(key)
        return deployment.models if deployment and deployment.configured == configured else []

    def discard_if_reconfigured(self, key: str, configured: str) -> None:
        """Delete the deploys of `key` if they were made over another configured model."""
        if (deployment := self._file.products.get(key)) and deployment.configured != configured:
            log.warning(
                "The configured model%s has changed, so it overrides the deployed model %s.",
                f" of {key.strip('/')}" if key else "",
                deployment.models[-1],
            )
            self.save_histories({key: (configured, [])})

    def clear(self) -> None:
        if keys := self._file.products:
            self.save_histories({key: ("", []) for key in keys})

    def save_histories(self, histories: Mapping[str, tuple[str, History]]) -> None:
        """Atomically set each key's configured model and history, and delete unused copies."""
        with self._lock:
            products = dict(self._file.products)
            for key, (configured, models) in histories.items():
                previous = products.pop(key, None)
                if models:
                    earlier = [*previous.withdrawn, *previous.models] if previous else []
                    withdrawn = [digest for digest in earlier if digest and digest not in models]
                    products[key] = _Deployment(
                        configured, models[-MAX_HISTORY_LENGTH:], withdrawn[-MAX_HISTORY_LENGTH:]
                    )
            used = {digest for deployment in products.values() for digest in deployment.models}
            origins = {digest: o for digest, o in self._origins.items() if digest in used}
            self._write_file(
                msgspec.structs.replace(self._file, products=products, origins=origins)
            )
        for path in self._model_directory.glob("*.onnx"):
            if path.stem not in used:
                path.unlink()

    def store_model(self, model: Model, origin: Path | None = None) -> None:
        """Copy `model` into the state directory. `origin` is the path that was deployed."""
        self._model_directory.mkdir(exist_ok=True)
        write_atomically(self._model_directory / f"{model.digest}.onnx", model.content)
        if origin:
            network = compute_graph_digest(load_model(origin).content)
            self._origins[model.digest] = _Origin(str(origin), network)

    def load_model(self, digest: str | None) -> Model | None:
        if digest is None:
            return None
        path = self._model_directory / f"{digest}.onnx"
        if not path.is_file() or compute_digest(path.read_bytes()) != digest:
            raise UserError(f"The deployed model {path} is missing or corrupt. {self._remedy}")
        return load_model(path)

    def find_recalibration(self, key: str, backend: BackendName) -> Path | None:
        """Return the origin of the deployed model if it now has the same network, recalibrated."""
        deployment = self._file.products.get(key)
        if deployment is None or (digest := deployment.models[-1]) not in self._origins:
            return None
        origin = self._origins[digest]
        path = Path(origin.path)
        try:
            if load_variant(path, backend).digest in (digest, *deployment.withdrawn):
                return None
            if compute_graph_digest(load_model(path).content) == origin.network:
                return path
            log.warning("%s has another network than the deployed copy %s.", path, digest)
        except (UserError, OSError):
            log.info("%s cannot be read; running its deployed copy %s.", path, digest)
        return None

    def _write_file(self, deployments: _DeploymentsFile) -> None:
        content = msgspec.json.encode(deployments)
        try:
            write_atomically(self._path, content + PADDING_BYTES * b" ")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._path.exists():
                raise
            if len(content) > (size := self._path.stat().st_size):
                raise
            with self._path.open("r+b", buffering=0) as file:
                file.write(content.ljust(size))
                os.fsync(file.fileno())
        self._file = deployments
