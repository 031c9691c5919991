"""Where a job starts: its settings, its folder, and the checkpoint or weights that it takes up."""

import logging
import shlex
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from dali_imagenet.checkpoint import discovery
from dali_imagenet.checkpoint.legacy import earlier_results, legacy_settings
from dali_imagenet.checkpoint.restart import JobIdentity, check_consensus
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.precedence import ConfigLayers
from dali_imagenet.distributed.world import World
from dali_imagenet.jobs.model import read_weights_file
from dali_imagenet.run_dir.lock import lock_run_dir
from dali_imagenet.run_dir.paths import check_writable, no_such_checkpoint, run_folder
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import is_import_path

log = logging.getLogger(__name__)

# What a model's weights presuppose, and so what --weights takes from one of our checkpoints.
_TRAVELS_WITH_WEIGHTS = ("arch", "blurpool", "mean", "std")
# These too, unless a recipe has its own.
_SIZES = ("crop_size", "val_crop_size", "val_size", "interpolation", "val_flip")
# The saved state has their shape.
_FIXED_FOR_A_RUN = ("optimizer", "no_decay", "blurpool", "momentum_correction")


@dataclass(frozen=True)
class Start:
    config: Config
    folder: Path
    is_writer: bool
    identity: JobIdentity
    resumed: Checkpoint | None
    source: Checkpoint | None  # of the weights


def find_start(layers: ConfigLayers, world: World, cleanup: ExitStack, started: float) -> Start:
    given = layers.merge()
    check_consensus(given, world)
    identity = JobIdentity.of(given, world, started)
    trains = not (given.evaluate or given.prof)
    claims: dict[Path, bool] = {}

    def claim(folder: Path) -> bool:
        if not trains:
            if world.is_main:
                check_writable(folder, "-c")
            return world.is_main
        if folder.resolve() not in claims:
            claims[folder.resolve()] = cleanup.enter_context(lock_run_dir(folder, world, identity))
        return claims[folder.resolve()]

    def own_checkpoint(folder: Path) -> Checkpoint | None:
        if not (trains and identity.can_be_restarted):
            return None
        return discovery.newest(folder, world, lambda glance: identity.restarts(glance.content))

    folder = run_folder(given)
    if given.checkpoint or given.resume == "auto":  # before reading, which a run that is ending could outdate
        claim(folder)
    if (restarted := own_checkpoint(folder)) is None:
        config, resumed, source = _as_asked(layers, world)
        if source:
            config = refuse_stored_imports(config, given, source.origin)
        if resumed and resumed.is_ours and not config.evaluate:
            _check_same_run(config, resumed)
        if source and config.use_ema and (config.evaluate or not resumed):
            source = source.with_ema_weights()
        asked_folder = _folder_of(config, resumed, world)
        is_writer = claim(asked_folder)
        if asked_folder == folder or (restarted := own_checkpoint(asked_folder)) is None:
            return Start(config, asked_folder, is_writer, identity, resumed, source)
        folder = asked_folder

    log.info("This is a restart of the job that saved %s, so it goes on from there.", restarted.origin)
    config = replace(layers.merge(restarted.settings), start_epoch=None)
    config = refuse_stored_imports(config, given, restarted.origin)
    saved = restarted.content
    if config.global_batch_size is None and saved["job"]["world_size"] != world.size:
        config = replace(config, global_batch_size=saved["global_batch"])  # nobody is there to adjust -b
    if identity.has_agent_of(saved["job"]):
        identity = replace(identity, started=saved["job"]["started"])
    return Start(config, folder, claim(folder), identity, restarted, restarted)


def _as_asked(layers: ConfigLayers, world: World) -> tuple[Config, Checkpoint | None, Checkpoint | None]:
    """Return the settings, the resumed checkpoint, and the file that the weights come from."""
    given = layers.merge()
    if found := _find_resumed(given, world):
        if given.synthetic and not found.settings.get("synthetic"):
            raise UserError(
                f"--synthetic would train the run of {found.origin} on noise. Use --weights instead."
            )
        if found.is_ours or given.evaluate:
            return layers.merge(found.settings), found, found
        config = layers.merge(legacy_settings(found))
        results = world.gather(earlier_results(found) if world.is_local_main else None)
        earlier = max(filter(None, results), key=lambda result: len(result["rows"]))
        resumed = replace(found, content={**found.content, "earlier": earlier})
        return config, resumed, resumed
    source = world.from_main(lambda: read_weights_file(given))
    if given.evaluate and not (source or given.pretrained):
        raise UserError("There are no weights to evaluate. Give --resume, --weights or --pretrained.")
    stored = source.settings if source else {}
    if stored.get("arch") != {**layers.file, **layers.flags}.get("arch", stored.get("arch")):
        stored = {}
    names = _TRAVELS_WITH_WEIGHTS + (() if given.recipe else _SIZES)
    return layers.merge(beneath={name: stored[name] for name in names if stored.get(name)}), None, source


def _check_same_run(config: Config, resumed: Checkpoint) -> None:
    for name in (*_FIXED_FOR_A_RUN, "recipe"):
        earlier = resumed.settings.get(name, OPTIONS[name].default)
        if getattr(config, name) != earlier:
            raise UserError(
                f"{OPTIONS[name].flag} cannot change within a run, and {resumed.origin} has "
                f"{earlier or 'none'}. For a new run from its weights, use --weights instead of --resume."
            )


def _find_resumed(given: Config, world: World) -> Checkpoint | None:
    folder = run_folder(given)
    if given.resume is None:
        return None
    if given.resume != "auto":
        if found := discovery.named(given.resume, folder, world):
            return found
        raise no_such_checkpoint(given.resume, folder)
    if (found := discovery.newest(folder, world)) is None:
        log.info("There is no checkpoint in %s to resume.", folder)
    return found


def _folder_of(config: Config, resumed: Checkpoint | None, world: World) -> Path:
    if config.checkpoint or resumed is None:
        return run_folder(config)
    views = world.gather(run_folder(config, resumed))  # a node that has just joined sees no run there
    return next((folder for folder in views if folder != run_folder(config)), views[0])


def refuse_stored_imports(config: Config, given: Config, origin: str) -> Config:
    """`config` has settings from the file `origin`, whose import paths would let it run code."""
    if config.evaluate:
        config = replace(config, hooks=given.hooks, loss=given.loss, bce_threshold=given.bce_threshold)
    unasked = []
    for name in ("arch", "loss", "hooks"):
        value = getattr(config, name)
        paths = value if name == "hooks" else [value] * is_import_path(value)
        if paths and value != getattr(given, name):
            unasked += [OPTIONS[name].flag, *paths]
    if unasked:
        raise UserError(
            f"{origin} names code to import, which only you may ask for. If you trust it, add: "
            f"{shlex.join(unasked)}"
        )
    return config
