"""Where a job starts: its run folder, the checkpoint or weights that it loads, and their settings.

A job that its launcher has restarted goes on from its own newest checkpoint, whatever its flags say. Any
other job takes --resume, or else --weights or --pretrained. A folder is locked before it is read, because a
run that is just ending may still save there.
"""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from dali_imagenet.assembly.architecture import with_channels_of
from dali_imagenet.assembly.repository import as_weights, for_random_weights, for_trained
from dali_imagenet.checkpoint.schema import Checkpoint, read_checkpoint
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import (
    check_same_run,
    config_for_checkpoint,
    config_for_restart,
    config_for_resume,
    config_for_weights,
    with_data,
)
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.foreign.resume import earlier_results, foreign_settings
from dali_imagenet.launch.logging import rank_log
from dali_imagenet.launch.process_group import (
    check_rank_counts,
    warn_if_nodes_cannot_join,
)
from dali_imagenet.run_dir import discovery
from dali_imagenet.run_dir.folder import RunFolder, claim_folder
from dali_imagenet.run_dir.paths import check_writable, no_such_checkpoint, run_folder
from dali_imagenet.run_dir.restart import JobIdentity, check_consensus
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import call_checked, import_callable, require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    config: Config  # as requested, with the checkpoint's settings
    folder: Path
    held: RunFolder | None  # on the ranks that write a training run
    identity: JobIdentity
    resumed: Checkpoint | None
    source: Checkpoint | None  # where the model's weights come from


def find_start(layers: ConfigLayers, world: World, cleanup: ExitStack, started: float) -> Start:
    """Lock the run folder and read the checkpoint. A restarted job always resumes its own checkpoint."""
    given = layers.given
    check_consensus(given, world)
    identity = JobIdentity.of(given, world, started)
    trains = not (given.evaluate or given.prof)
    locked: dict[Path, RunFolder | None] = {}

    def lock(folder: Path) -> RunFolder | None:
        if not trains:
            if world.is_main:
                check_writable(folder, "-c")
            return None
        if folder.resolve() not in locked:
            locked[folder.resolve()] = cleanup.enter_context(claim_folder(folder, world, identity))
        return locked[folder.resolve()]

    def own_checkpoint(folder: Path) -> Checkpoint | None:
        """The newest checkpoint that an earlier attempt at this job saved."""
        if not (trains and identity.can_be_restarted):
            return None
        return discovery.newest(folder, world, lambda checkpoint: identity.restarts(checkpoint.content))

    folder = run_folder(given)
    if given.checkpoint or given.resume == "auto":
        lock(folder)  # before reading, since a run that is ending may still save
    restarted = own_checkpoint(folder)
    if restarted is None:
        config, resumed, source = _read_requested(layers, world)
        if source and config.use_ema and (config.evaluate or not resumed):
            source = source.with_ema_weights()
        requested_folder = _folder_of(config, resumed, world)
        held = lock(requested_folder)
        if requested_folder != folder:
            restarted = own_checkpoint(requested_folder)
        if restarted is None:
            return Start(config, requested_folder, held, identity, resumed, source)
        folder = requested_folder

    log.info("This is a restart of the job that saved %s, so it continues from there.", restarted.origin)
    layers = for_trained(layers, restarted, world)
    config, saved_job = config_for_restart(layers, restarted, world.size), restarted.content["job"]
    if identity.has_agent_of(saved_job):
        identity = replace(identity, started=saved_job["started"])
    return Start(config, folder, lock(folder), identity, restarted, restarted)


def _read_requested(
    layers: ConfigLayers, world: World
) -> tuple[Config, Checkpoint | None, Checkpoint | None]:
    """Return the settings, the checkpoint of --resume, and the file that the weights come from."""
    given = layers.given
    resumed = _find_resumed(given, world)
    if resumed is None:
        config, source = _read_first_weights(as_weights(layers, world), world)
        return config, None, source

    layers = for_trained(layers, resumed, world)
    if given.synthetic and not resumed.settings.get("synthetic"):
        raise UserError(
            f"--synthetic would train the run of {resumed.origin} on noise. Use --weights instead."
        )
    if given.evaluate:
        config = config_for_checkpoint(layers, resumed)
    elif resumed.is_resumable:
        config = config_for_resume(layers, resumed, world.size)
        check_same_run(config, resumed)
    else:
        config = config_for_checkpoint(layers, resumed, foreign_settings(resumed, layers))
        results = world.gather(earlier_results(resumed) if world.is_local_main else None)
        earlier = max(filter(None, results), key=lambda result: len(result["rows"]))
        resumed = replace(resumed, content={**resumed.content, "earlier": earlier})
    return config, resumed, resumed


def _read_first_weights(layers: ConfigLayers, world: World) -> tuple[Config, Checkpoint | None]:
    given = layers.given
    if not given.weights:
        if given.evaluate and not given.pretrained:
            raise UserError("There are no weights to evaluate. Give --resume, --weights or --pretrained.")
        return for_random_weights(layers, world).given, None
    source = _find_weights(given, world)
    layers = for_trained(layers, source, world)
    if given.evaluate:
        return config_for_checkpoint(layers, source), source
    return with_channels_of(config_for_weights(layers, source), source), source


def _find_weights(given: Config, world: World) -> Checkpoint:
    path = Path(str(given.weights)).expanduser()
    found = discovery.delivered(str(given.weights), Path(), world, given.use_ema)
    return found or world.from_main(lambda: read_checkpoint(path))  # which says what is wrong


def _find_resumed(given: Config, world: World) -> Checkpoint | None:
    folder = run_folder(given)
    if given.resume is None:
        return None
    if given.evaluate:
        name = str(folder) if given.resume == "auto" else given.resume
        found = discovery.delivered(name, folder, world, given.use_ema)
    elif given.resume == "auto":
        found = discovery.newest(folder, world)
    else:
        found = discovery.named(given.resume, folder, world)
    if found is None and given.resume != "auto":
        raise no_such_checkpoint(given.resume, folder)
    if found is None:
        log.info("There is no checkpoint in %s to resume.", folder)
    return found


def _folder_of(config: Config, resumed: Checkpoint | None, world: World) -> Path:
    if config.checkpoint or resumed is None:
        return run_folder(config)
    # Ask every rank: a node that has just joined has no copy of the run, and would choose the default.
    choices = world.gather(run_folder(config, resumed))
    return next((folder for folder in choices if folder != run_folder(config)), choices[0])


def begin(layers: ConfigLayers, world: World, cleanup: ExitStack, started: float) -> tuple[Start, list[Hook]]:
    """The first part of any job's set-up. Return where it starts, and the hooks of --hooks."""
    warn_if_nodes_cannot_join()
    start = find_start(layers, world, cleanup, started)
    config = with_data(start.config, start.source if start.config.evaluate else start.resumed)
    if config.rank_logs:
        cleanup.enter_context(rank_log(start.folder, world.rank))
    check_rank_counts(config.nworkers, config.nwpernode, world)
    for tracker in ("tensorboard", "wandb", "mlflow"):
        if getattr(config, tracker) and not config.evaluate:
            require(tracker, f"--{tracker}", tracker)
    return replace(start, config=config), list(map(_make_hook, config.hooks))


def _make_hook(path: str) -> Hook:
    hook = call_checked(import_callable(path, "--hooks"), f"The hook {path}")
    if not isinstance(hook, Hook):
        raise UserError(f"--hooks: {path} makes a {type(hook).__name__}. Derive it from dali_imagenet.Hook.")
    return hook
