"""A station's products: loading them, changeover, deploy and rollback."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edge_runtime.camera.correction import load_correction
from edge_runtime.common.files import compute_digest
from edge_runtime.common.users import get_user_name
from edge_runtime.diagnostics.drift_alarms import DriftAlarms, SaveFile
from edge_runtime.errors import UserError
from edge_runtime.inspection.inspector import CameraState, Inspector
from edge_runtime.inspection.rules_file import load_rules
from edge_runtime.model.model_file import MAIN_FILE, Metadata, Model
from edge_runtime.model.variants import load_variant
from edge_runtime.protocol.audit import AuditAction
from edge_runtime.station.audit_recorder import AuditRecorder, Author
from edge_runtime.station.deployments import Deployments, History
from edge_runtime.station.runtime import CameraRuntime, ProductRuntime
from edge_runtime.station.settings import Settings
from edge_runtime.station.shadow import Shadow

log = logging.getLogger(__name__)

Models = Mapping[str, Model | None]
"""A model for each of some cameras. None collects images without one."""


class Products:
    """Every product is loaded and checked at start-up, so that a changeover cannot fail on it."""

    def __init__(
        self, settings: Settings, state_directory: Path, save_file: SaveFile, audit: AuditRecorder
    ) -> None:
        self._settings, self._directory = settings, state_directory
        self._save_file, self._audit = save_file, audit
        # A deploy while collecting lasts until the next start, and leaves the history untouched.
        self._deployments = Deployments(state_directory / ("collect" if settings.collect else ""))
        if settings.collect:
            self._deployments.clear()
        self.names = list(settings.products)
        self._runtimes = {name: self._load_product(name) for name in self.names or [""]}
        selected = self._deployments.selected or ""
        self._running = selected if selected in self._runtimes else next(iter(self._runtimes))
        for runtime in self.runtimes:
            self._record_start(runtime)
        if self.names:
            with suppress(OSError):  # Creates the file while the disk has space.
                self._deployments.select_product(self._running)
            log.info("Running the product %s.", self._running)

    @property
    def running(self) -> ProductRuntime:
        return self._runtimes[self._running]

    @property
    def runtimes(self) -> list[ProductRuntime]:
        return list(self._runtimes.values())

    def select_product(self, name: str, author: Author) -> None:
        if (runtime := self._get_runtime(name)) is not self.running:
            self._audit.record_change("select", runtime, author)
            self._deployments.select_product(name)
            self._running = name
            log.info("Changed over to the product %s.", name)

    def deploy_model(
        self, path: Path, product: str | None, camera: str | None, shadow: bool, author: Author
    ) -> None:
        runtime = self._get_runtime(product)
        cameras = _select_cameras(runtime, camera)
        if not path.is_absolute():
            raise UserError(f"{path} is not an absolute path on the station's machine.")
        model = load_variant(path, self._settings.backend)
        for current in cameras.values():
            if current.inspector:
                require_same_codes(current.inspector.model.metadata, model.metadata)
        if shadow:
            self._set_shadow(runtime, cameras, Shadow(self._create_inspector(model, cameras, 1)))
            log.info("Comparing %s (%s) with the running model.", model.path, model.digest)
        elif any(current.model_digest != model.digest for current in cameras.values()):
            changed = self._replace_models(runtime, dict.fromkeys(cameras, model))
            self._deployments.store_model(model, path)
            histories = {}
            for name, current in cameras.items():
                if current.inspector:
                    self._deployments.store_model(current.inspector.model)
                history = self._get_history(runtime, name) or [current.model_digest]
                histories[name] = [*history, model.digest]
            self._commit_change("deploy", changed, histories, author)
            log.info("Deployed %s (%s).", model.path, model.digest)

    def roll_back_model(
        self, product: str | None, camera: str | None, shadow: bool, author: Author
    ) -> None:
        runtime = self._get_runtime(product)
        if shadow:
            cameras = runtime.cameras if camera is None else _select_cameras(runtime, camera)
            self._set_shadow(runtime, cameras, None)
            return
        names = _select_cameras(runtime, camera)
        histories = {name: self._get_history(runtime, name)[:-1] for name in names}
        if not all(histories.values()):
            advice = " Name one camera with --camera." if any(histories.values()) else ""
            raise UserError(f"There is no earlier model to roll back to.{advice}")
        models = {name: self._deployments.load_model(h[-1]) for name, h in histories.items()}
        self._commit_change("rollback", self._replace_models(runtime, models), histories, author)
        digests = {history[-1] or "collecting" for history in histories.values()}
        log.info("Rolled back to %s.", ", ".join(digests))

    def _commit_change(
        self,
        action: AuditAction,
        runtime: ProductRuntime,
        histories: Mapping[str, History],
        author: Author,
    ) -> None:
        self._audit.record_change(action, runtime, author)
        self._deployments.save_histories(
            {
                _format_key(runtime, name): (runtime.cameras[name].configured, history)
                for name, history in histories.items()
            }
        )
        self._runtimes[runtime.product or ""] = runtime

    def _set_shadow(
        self, runtime: ProductRuntime, cameras: Mapping[str, CameraRuntime], shadow: Shadow | None
    ) -> None:
        changed = {name: replace(camera, shadow=shadow) for name, camera in cameras.items()}
        self._runtimes[runtime.product or ""] = runtime.replace_cameras(changed)

    def _get_runtime(self, product: str | None) -> ProductRuntime:
        if product is not None and product not in self.names:
            choices = ", ".join(self.names)
            advice = f"The station has: {choices}" if choices else "Name products in station.toml"
            raise UserError(f"There is no product {product!r}. {advice}.")
        return self.running if product is None else self._runtimes[product]

    def _get_history(self, runtime: ProductRuntime, camera: str) -> History:
        configured = runtime.cameras[camera].configured
        return self._deployments.get_history(_format_key(runtime, camera), configured)

    def _load_product(self, product: str) -> ProductRuntime:
        cameras, models = {}, {}
        for name in self._settings.get_cameras():
            cameras[name], models[name] = self._load_camera(product, name)
        runtime = ProductRuntime(product or None, cameras)
        for name in cameras:
            if history := self._get_history(runtime, name):
                models[name] = self._deployments.load_model(history[-1])
        runtime = self._replace_models(runtime, models, self._settings.relearn)
        for name, camera in runtime.cameras.items():
            self._deployments.discard_if_reconfigured(_format_key(runtime, name), camera.configured)
            suffix = f" for the camera {name}" if name else ""
            if inspector := camera.inspector:
                log.info(
                    "Running %s with %s%s.", inspector.model.path, inspector.backend.name, suffix
                )
            else:
                log.info("Collecting images without a model%s: nothing passes.", suffix)
        return runtime

    def _load_camera(self, product: str, name: str) -> tuple[CameraRuntime, Model | None]:
        """Return the camera's runtime without a model, and its configured model."""
        model_path, camera_file, rules_path = self._settings.resolve_files(product, name)
        correction = rules = None
        if camera_file:
            correction = load_correction(camera_file)
            self._audit.add_file(correction.digest, ".json", camera_file.read_bytes())
        if rules_path:
            rules = load_rules(rules_path)
            self._audit.add_file(rules.digest, ".toml", rules.content)
        state = CameraState(correction=correction, rules=rules)
        if self._settings.collect:
            return CameraRuntime(state, "collect"), None
        model = load_variant(model_path, self._settings.backend)
        main_path = model_path / MAIN_FILE if model_path.is_dir() else model_path
        digest = model.digest if model.path == main_path else compute_digest(main_path.read_bytes())
        return CameraRuntime(state, f"{compute_digest(bytes(main_path.resolve()))} {digest}"), model

    def _record_start(self, runtime: ProductRuntime) -> None:
        """Audit the start, and deploy again each deployed path that has been recalibrated."""
        try:
            self._audit.record_change("start", runtime, Author(get_user_name()))
        except OSError as error:
            log.warning("Cannot record the start in the audit trail: %s.", error)
        for name in runtime.cameras:
            key, backend = _format_key(runtime, name), self._settings.backend
            if path := self._deployments.find_recalibration(key, backend):
                author = Author(get_user_name(), reason=f"{path} was recalibrated after its deploy")
                log.info("%s.", author.reason)
                self.deploy_model(path, runtime.product, name or None, False, author)

    def _replace_models(
        self, runtime: ProductRuntime, models: Models, relearn: bool = False
    ) -> ProductRuntime:
        """Return `runtime` with `models`. Cameras with the same model share one inspector."""
        current = {
            n: c.inspector.model if c.inspector else None for n, c in runtime.cameras.items()
        }
        digests = {name: model and model.digest for name, model in {**current, **models}.items()}
        cameras = dict(runtime.cameras)
        for model in {model.digest: model for model in models.values() if model}.values():
            batch = {name: c for name, c in cameras.items() if digests[name] == model.digest}
            inspector = self._create_inspector(model, batch, len(batch))
            cameras |= {name: replace(c, inspector=inspector) for name, c in batch.items()}
        for name, new_model in models.items():
            if new_model is None:
                cameras[name] = CameraRuntime(cameras[name].state, cameras[name].configured)
                continue
            key, camera_digest = _format_key(runtime, name), cameras[name].digests["camera_file"]
            path = self._directory / f"drift{key and '-' + compute_digest(key.encode())}.json"
            reject_run = self._settings.reject_run
            drift = DriftAlarms(
                path, self._save_file, new_model, camera_digest, reject_run, relearn
            )
            cameras[name] = replace(cameras[name], drift=drift, shadow=None)
        return runtime.replace_cameras(cameras)

    def _create_inspector(
        self, model: Model, cameras: Mapping[str, CameraRuntime], batch_size: int
    ) -> Inspector:
        settings = self._settings
        inspector = Inspector(model, settings.backend, settings.threads, batch_size=batch_size)
        for name, camera in cameras.items():
            try:
                inspector.check_camera(camera.state)
            except UserError as error:
                raise UserError(f"Camera {name}: {error}" if name else str(error)) from error
        return inspector


def _format_key(runtime: ProductRuntime, camera: str) -> str:
    """Return the name under which a camera's deploys and drift baseline are stored."""
    return (runtime.product or "") + (f"/{camera}" if camera else "")


def _select_cameras(runtime: ProductRuntime, name: str | None) -> Mapping[str, CameraRuntime]:
    """Return the named camera, or every camera if they all run one model."""
    choices = ", ".join(runtime.cameras) or "one unnamed camera"
    if name is None:
        if len({camera.model_digest for camera in runtime.cameras.values()}) > 1:
            raise UserError(f"The cameras run different models. Give --camera, one of: {choices}.")
        return runtime.cameras
    if name not in runtime.cameras:
        raise UserError(f"There is no camera {name!r}. The station has: {choices}.")
    return {name: runtime.cameras[name]}


def require_same_codes(running: Metadata, new: Metadata) -> None:
    """Reject a model that changes the meaning of a PLC class code, or the good class."""
    codes = {info.name: info.code for info in running.classes}
    names = {info.code: info.name for info in running.classes}
    for info in new.classes:
        if codes.get(info.name, info.code) != info.code:
            change = f"gives {info.name} the code {info.code} instead of {codes[info.name]}"
        elif names.get(info.code, info.name) != info.name:
            change = f"gives the code {info.code} to {info.name} instead of {names[info.code]}"
        elif running.good not in (None, new.good):
            change = f"has the good class {new.good} instead of {running.good}"
        else:
            continue
        raise UserError(
            f"The new model {change}. Train it with the running model's codes, or, if the PLC's "
            "program changes too, restart the station with it as --model."
        )
