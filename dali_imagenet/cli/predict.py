"""`dali-imagenet predict`."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout

from dali_imagenet.cli.datasets import add_stage_flag
from dali_imagenet.cli.output import USER_ERROR, report
from dali_imagenet.config.flags import Parser, settings_in
from dali_imagenet.config.options import FEATURE_METHODS, OPEN_SET_METHODS
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.terminal import escaped


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet predict",
        "Name the likeliest classes of images, or their tags. The checkpoint supplies any other settings.",
    )
    parser.add_argument(
        "model",
        metavar="CHECKPOINT",
        help="a run's folder, a checkpoint, weights, a pretrained model's name, or hf-hub:OWNER/NAME",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="an image, a folder, a shard or a split")
    parser.add_count("-k", "--top", default=None, help="classes to show (default: 5, or with -o, 1)")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE.csv",
        help="write each image's path, class and confidence; for tags, its labels and every probability",
    )
    parser.add_argument("--features", metavar="FILE.npz", help="write the embeddings, with their paths")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each image")
    parser.add_argument("--openset", metavar="PATH", help="the results of `openset`: also answer unknown")
    parser.add_argument("--method", choices=OPEN_SET_METHODS, help="the open-set method (default: openmax)")
    parser.add_settings(
        "use_ema",
        "arch",
        "class_map",
        "crop_size",
        "val_size",
        "mean",
        "std",
        "precision",
        "device",
        "loader",
    )
    parser.add_settings(
        "exif_rotate", "pixel_range", "transparency", "text_encoding", "allow_missing_shards", "index_cache"
    )
    add_stage_flag(parser)
    args = parser.parse(argv)
    open_set_path = vars(args).pop("openset")  # a path here, unlike train's --openset
    if args.method and not open_set_path:
        parser.error("--method needs --openset")
    for flag, name, suffix in (("-o", args.output, ".csv"), ("--features", args.features, ".npz")):
        if name is not None and not name.lower().endswith(suffix):
            parser.error(f"{flag} must name a {suffix} file, and {name} is not one")
    with ExitStack() as cleanup:
        return _predict(args, open_set_path, cleanup)


def _predict(args: argparse.Namespace, open_set_path: str | None, cleanup: ExitStack) -> int:
    from dali_imagenet.assembly.trained_model import load_trained
    from dali_imagenet.inference.output_files import AnswerFiles
    from dali_imagenet.inference.predict import open_set_model, outputs_of_files, tag_answer
    from dali_imagenet.models.imagenet import readable_names
    from dali_imagenet.utils.meters import top_classes

    count = args.top or (1 if args.output else 5)
    files = AnswerFiles(args.output, args.features, cleanup)
    # Whether a run turned its photos was a matter of its dataset, and says nothing about these.
    flags = {"exif_rotate": True, **settings_in(args)}
    needs_head = bool(args.output or args.json or open_set_path or not args.features)
    trained = load_trained(args.model, flags, needs_head=needs_head)
    print(escaped(trained.provenance, keep="\n"), file=sys.stderr)  # standard output is for the answers
    method = args.method or "openmax"
    open_set = None if open_set_path is None else open_set_model(open_set_path, trained, method)
    classes, thresholds = trained.classes, trained.thresholds
    is_printed = args.json or not (args.output or args.features)
    if thresholds and args.top and not is_printed:
        raise UserError("-k is for printed answers. For a model of tags, -o has every class: leave out -k.")
    names, status = readable_names(classes), 0
    for file, output in outputs_of_files(
        trained, args.files, method in FEATURE_METHODS or bool(args.features)
    ):
        if isinstance(output, str):
            report(escaped(f"{file}: {output}."))
            status = USER_ERROR
            continue
        if not needs_head:
            files.add({"path": file}, output.features)
            continue
        logits = output.logits[0]
        if thresholds:
            files.add_tags(file, logits, output.features)
            if is_printed:
                entry = tag_answer(file, logits, classes, names, thresholds, args.top or 5)
                heading = f"{file}: {', '.join(entry['labels']) or '(no tags)'}"
                print(json.dumps(entry) if args.json else _as_text(heading, entry["top"]))
            continue
        # Take at least 5, so that ties are broken as in validation.
        labels = top_classes(output.logits, max(count, 5))[0, :count]
        top = [
            {
                "label": label,
                "class": classes[label],
                "name": names[label],
                "probability": probability,
            }
            for label, probability in zip(labels.tolist(), logits.softmax(0)[labels].tolist(), strict=True)
        ]
        entry = {"path": file, "top": top}
        heading = file
        if open_set:
            label = int(open_set.predict(*output)[method].prediction)
            is_unknown = not 0 <= label < len(names)
            entry["unknown"] = is_unknown
            entry["answer"] = "unknown" if is_unknown else names[label]
            heading += f": {entry['answer']}"
        files.add(entry, output.features)
        if is_printed:
            print(json.dumps(entry) if args.json else _as_text(heading, top))
    with redirect_stdout(sys.stderr):  # where the log says which earlier files were kept
        for message in files.write(classes, thresholds):
            print(escaped(message))
    return status


def _as_text(heading: str, top: list[dict]) -> str:
    lines = [heading]
    for entry in top:
        line = f"  {entry['probability']:6.1%}  {entry['name']}"
        if entry["class"] != entry["name"]:
            line += f" ({entry['class']})"
        lines.append(line)
    return "\n".join(map(escaped, lines))
