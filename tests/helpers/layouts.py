"""The same class-folder dataset, written again in each layout."""

import io
import json
import shutil
import tarfile


def images_of(data, split):
    """(file, class, the class's number, a name that is unique in the dataset)"""
    classes = sorted(folder.name for folder in (data / "train").iterdir())
    files = sorted((data / split).glob("*/*"))
    return [
        (f, f.parent.name, classes.index(f.parent.name), f"{split} {n}.JPEG") for n, f in enumerate(files)
    ]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members))


def tar_bytes(members, mode="w"):
    """`members` are (name, content), or a TarInfo with no content."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return file.getvalue()


def _flat(data, split, folder, label_file, line, header=""):
    folder.mkdir(parents=True, exist_ok=True)
    rows = images_of(data, split)
    for file, _, _, name in rows:
        shutil.copy(file, folder / name)
    lines = (
        line.format(name=name, stem=name[:-5], label=label, number=n) for _, label, n, name in reversed(rows)
    )
    label_file.write_text(header + "\n".join(lines) + "\n")


def symlinks(data, root):
    for split, name in (("train", "train"), ("val", "validation")):
        for file, label, _, unique in images_of(data, split):
            link = root / name / label / "глубже/猫" / unique
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def kaggle(data, root):
    tree = root / "ILSVRC/Data/CLS-LOC"
    shutil.copytree(data / "train", tree / "train")
    _flat(
        data,
        "val",
        tree / "val",
        root / "LOC_val_solution.csv",
        "{stem},{label} 1 2 3 4 {label} 5 6 7 8 ",
        "ImageId,PredictionString\n",
    )
    (root / "LOC_train_solution.csv").write_text("ImageId,PredictionString\n0,wrong 1 2 3 4\n")


def caffe(data, root):
    """Caffe's label files, with class numbers that are not in the order of the folders."""
    shutil.copytree(data / "train", root / "train")
    lines = [f"{label}/{file.name} {90 - number}\n" for file, label, number, _ in images_of(data, "train")]
    (root / "train.txt").write_text("".join(lines))
    _flat(data, "val", root / "val", root / "val.txt", "")
    (root / "val.txt").write_text("".join(f"{name} {90 - n}\n" for _, _, n, name in images_of(data, "val")))


def caffe_val_alone(data, root):
    shutil.copytree(data / "train", root / "train")
    _flat(data, "val", root / "valid", root / "val.txt", "{name} {number}")


def tiny_imagenet(data, root):
    for folder in (data / "train").iterdir():
        shutil.copytree(folder, root / "train" / folder.name / "images")
        (root / "train" / folder.name / "boxes.txt").write_text("")
    _flat(
        data, "val", root / "val/images", root / "val/val_annotations.txt", "{name}\t{label}\t0\t32\t44\t62"
    )


def csv_names(data, root):
    for split in ("train", "val"):
        _flat(
            data,
            split,
            root / split,
            root / f"{split}.csv",
            "{label};" + split + "\\{name}",
            "Class;File name\n",
        )


def csv_numbers_in_one_folder(data, root):
    for split in ("train", "val"):
        _flat(data, split, root / "images", root / f"{split}.csv", "{stem},{number}", "id,label\n")


def webdataset_numbers(data, root):
    _shards(data, lambda split, n: root / f"set-{split}-{n:04}.tar", lambda _, n: (".cls", str(n)))


def webdataset_names(data, root):
    _shards(
        data,
        lambda split, n: root / split / f"{n}.tar",
        lambda label, _: (".json", json.dumps({"label": label})),
    )


def _shards(data, path_of, label_of):
    for split in ("train", "val"):
        for number in range(3):
            members = []
            for file, label, place, name in images_of(data, split)[number::3]:
                suffix, text = label_of(label, place)
                members += [
                    (f"./a.b/{name[:-5]}{suffix}", text.encode()),
                    (f"./a.b/{name}", file.read_bytes()),
                ]
            write_tar(path_of(split, number), members)


LAYOUTS = [
    symlinks,
    kaggle,
    caffe,
    caffe_val_alone,
    tiny_imagenet,
    csv_names,
    csv_numbers_in_one_folder,
    webdataset_numbers,
    webdataset_names,
]
