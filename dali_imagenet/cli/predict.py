"""`dali-imagenet predict`."""

import json
from collections.abc import Sequence

from dali_imagenet.cli.output import USER_ERROR, report
from dali_imagenet.config.flags import Parser, settings_in
from dali_imagenet.config.options import OPEN_SET_METHODS


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet predict",
        "Name the likeliest classes of images. The checkpoint supplies the settings that are not given.",
    )
    parser.add_argument("model", metavar="CHECKPOINT", help="a checkpoint, weights, or a run's folder")
    parser.add_argument("files", nargs="+", metavar="FILE", help="an image, or a folder of them")
    parser.add_count("-k", "--top", default=5, help="classes to show")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each image")
    parser.add_argument("--openset", metavar="PATH", help="the results of `openset`, to answer unknown too")
    parser.add_argument("--method", choices=OPEN_SET_METHODS, help="for that answer (default: openmax)")
    parser.add_settings(
        "use_ema", "arch", "class_map", "crop_size", "val_size", "precision", "device", "loader"
    )
    arguments = parser.parse(argv)
    fitted = vars(arguments).pop("openset")  # not the setting of that name
    if arguments.method and not fitted:
        parser.error("--method needs --openset")

    from dali_imagenet.jobs.predict import image_files, load_trained, logits_of_files, open_set_model
    from dali_imagenet.models.registry import readable_names
    from dali_imagenet.utils.meters import top_classes

    trained = load_trained(arguments.model, settings_in(arguments))
    open_set = None if fitted is None else open_set_model(fitted, trained)
    names, status = readable_names(trained.classes), 0
    for file, logits in logits_of_files(trained, image_files(arguments.files)):
        if isinstance(logits, str) or logits.isnan().any():
            report(f"{file}: {logits if isinstance(logits, str) else 'its scores are NaN'}.")
            status = USER_ERROR
            continue
        labels = top_classes(logits[None], max(arguments.top, 5))[0, : arguments.top]  # ties as in validation
        top = [
            {"label": label, "class": trained.classes[label], "name": names[label], "probability": chance}
            for label, chance in zip(labels.tolist(), logits.softmax(0)[labels].tolist(), strict=True)
        ]
        entry: dict[str, object] = {"path": file, "top": top}
        heading = file
        if open_set:
            label = int(open_set.predict(logits[None])[arguments.method or "openmax"].prediction)
            entry["unknown"] = is_unknown = not 0 <= label < len(names)
            entry["answer"] = "unknown" if is_unknown else names[label]
            heading += f": {entry['answer']}"
        print(json.dumps(entry) if arguments.json else _as_text(heading, top))
    return status


def _as_text(heading: str, top: list[dict]) -> str:
    lines = (
        f"  {entry['probability']:6.1%}  {entry['name']}"
        + f" ({entry['class']})" * (entry["class"] != entry["name"])
        for entry in top
    )
    return "\n".join([heading, *lines])
