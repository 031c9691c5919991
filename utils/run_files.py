"""The name of every file in a run's folder. It is here because `utils` and `pipelines` need some too."""

LATEST = "checkpoint.pth.tar"
PREVIOUS = "checkpoint.previous.pth.tar"
BEST = "model_best.pth.tar"
SNAPSHOT_PREFIX = "epoch-"  # see run_dir.paths.snapshot_name
FINAL = "model_final"  # as .pth, with a .json beside it
FINAL_EMA = "model_final_ema"

CONFIG = "config.yaml"
LOG = "log.txt"
SPLIT = "split.csv"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
TENSORBOARD = "tensorboard"
BAD_FILES = "bad_files.txt"
RANK_LOG = "logs/rank-{rank}.log"
TRACE = "trace.json"

EVALUATION = "evaluation.json"
RESULTS = "results.json"
REPORT = "report.html"
AUDIT_PAGE = "audit.html"
AUDIT_TABLE = "audit.csv"
PER_CLASS = "per_class.csv"
CONFUSIONS = "confusions.csv"
OPEN_SET_METRICS = "openset.json"
OPEN_SET_PLOT = "openset.png"
OPEN_SET_MODEL = "openset.pth"

LOCK = ".lock"
EARLIER_RUN = "earlier-{number}"  # a subfolder for the files of a run that was replaced
