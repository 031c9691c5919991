"""The name of every file in a run's folder."""

LATEST = "checkpoint.pth.tar"
PREVIOUS = "checkpoint.previous.pth.tar"
BEST = "model_best.pth.tar"

LOG = "log.txt"
METRICS = "metrics.jsonl"

BAD_FILES = "bad_files.txt"

CONFIG = "config.yaml"
EVALUATION, PER_CLASS, CONFUSIONS = "evaluation.json", "per_class.csv", "confusions.csv"
OPEN_SET_METRICS, OPEN_SET_PLOT, OPEN_SET_MODEL = "openset.json", "openset.png", "openset.pth"
CURVES, TENSORBOARD = "curves.png", "tensorboard"
FINAL, FINAL_EMA = "model_final", "model_final_ema"  # each as .pth, with .json beside it
