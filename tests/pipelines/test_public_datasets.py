"""Public datasets, as their archives unpack. Each is read rightly, or refused with flags that work."""

import pytest
from downloads import class_folders, offered, pictures, refusal, table, trained
from support import csv_rows

pytestmark = pytest.mark.slow

SIDES = {"train": range(4), "val": range(4, 6), "test": range(6, 9)}


def test_describable_textures(capsys):
    names = ["banded", "dotted", "woven"]
    pictures(*(f"dtd/images/{name}/{name}_{n:04}.jpg" for name in names for n in range(9)))
    for fold in (1, 2):
        for side, numbers in SIDES.items():
            files = (f"{name}/{name}_{(n + 3 * fold) % 9:04}.jpg" for name in names for n in numbers)
            table(f"dtd/labels/{side}{fold}.txt", *files)
    table("dtd/labels/labels_joint_anno.txt", *(f"{name}/{name}_0001.jpg {name} lined " for name in names))
    assert offered(refusal(capsys)) == [
        "--train-split dtd/labels/train1.txt",
        "--train-split dtd/labels/train2.txt",
    ]
    assert offered(refusal(capsys, "--train-split labels/train2.txt"))[1] == "-v dtd/labels/val2.txt"
    assert trained("--train-split labels/train2.txt -v labels/val2.txt") == (12, 6, names)


def test_fgvc_aircraft(capsys):
    levels = {"variant": ["707-320", "727-200", "Cessna 172"], "manufacturer": ["Boeing", "Boeing", "Cessna"]}
    pictures(*(f"data/images/10{k}00{n}.jpg" for k in range(3) for n in range(9)))
    table("data/variants.txt", *levels["variant"])
    table("data/images_box.txt", *(f"10{k}00{n} 3 1{n} 20 2{k}" for k in range(3) for n in range(9)))
    for side, numbers in SIDES.items():
        table(f"data/images_{side}.txt", *(f"10{k}00{n}" for k in range(3) for n in numbers))
        for level, names in levels.items():
            table(
                f"data/images_{level}_{side}.txt",
                *(f"10{k}00{n} {names[k]}" for k in range(3) for n in numbers),
            )
    assert "--train-split data/images_variant_train.txt" in offered(refusal(capsys))
    flags = "--train-split images_variant_train.txt -v images_variant_val.txt"
    assert trained(flags) == (12, 6, levels["variant"])


def test_german_traffic_signs(capsys):
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"
    for k in range(3):
        files = [f"{track:05}_{frame:05}.ppm" for track in range(2) for frame in range(2)]
        pictures(*(f"GTSRB/Training/{k:05}/{file}" for file in files))
        table(
            f"GTSRB/Training/{k:05}/GT-{k:05}.csv", header, *(f"{file};24;24;5;5;20;20;{k}" for file in files)
        )
    pictures(*(f"GTSRB/Final_Test/Images/{n:05}.ppm" for n in range(6)))
    table("GT-final_test.csv", header, *(f"{n:05}.ppm;24;24;5;5;20;20;{n % 3}" for n in range(6)))
    assert "-v GT-final_test.csv" in refusal(capsys)
    assert trained("-v GT-final_test.csv") == (12, 6, ["00000", "00001", "00002"])


def test_eurosat():
    class_folders("eurosat/2750", ["AnnualCrop", "Forest", "River"])
    assert trained("--val-split 0.25") == (9, 3, ["AnnualCrop", "Forest", "River"])


def test_sun397():
    names = ["a/abbey", "a/apartment_building/outdoor", "b/bakery/shop", "b/barn"]
    class_folders("SUN397", names)
    table("SUN397/ClassName.txt", *(f"/{name}" for name in names))
    assert trained("--val-split 0.25") == (12, 4, names)


def test_caltech_101():
    names = ["BACKGROUND_Google", "Faces", "accordion"]
    class_folders("101_ObjectCategories", names)
    for name in names[1:]:
        table(f"Annotations/{name}/annotation_0001.mat", "MATLAB 5.0")
    assert trained("--val-split 0.25") == (9, 3, names)


def test_deep_weeds(capsys):
    species = ["Chinee apple", "Lantana", "Negative"]
    files = {(k, n): f"2017020{k}-15400{n}-0.jpg" for k in range(3) for n in range(9)}
    pictures(*(f"images/{file}" for file in files.values()))
    table(
        "labels/labels.csv", "Filename,Label,Species", *(f"{files[k, n]},{k},{species[k]}" for k, n in files)
    )
    for fold in (0, 1):
        for side, numbers in SIDES.items():
            rows = (f"{files[k, (n + 3 * fold) % 9]},{k}" for k in range(3) for n in numbers)
            table(f"labels/{side}_subset{fold}.csv", "Filename,Label", *rows)
    assert offered(refusal(capsys))[0] == "--train-split labels/train_subset0.csv"
    assert trained("--train-split labels/train_subset0.csv -v labels/val_subset0.csv") == (12, 6, list("012"))


def test_waterbirds(capsys):
    birds = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "009.Brewer_Blackbird", "010.Cardinal"]
    class_folders(".", birds, 9)
    rows = (
        f"{9 * k + n + 1},{bird}/{n}.jpg,{int(k < 2)},{split},{n % 2},/o/ocean/{k}{n}000.jpg"
        for k, bird in enumerate(birds)
        for split, numbers in enumerate(SIDES.values())
        for n in numbers
    )
    table("metadata.csv", "img_id,img_filename,y,split,place,place_filename", *rows)
    assert "--train-split 0 -v 1" in refusal(capsys, "--val-split 0.25")
    assert trained("--train-split 0 -v 1") == (16, 8, ["0", "1"])


def test_stanford_online_products(capsys):
    kinds = ["bicycle_final", "chair_final"]
    for side, products in (("train", range(1, 5)), ("test", range(5, 7))):
        files = [
            (product, f"{kinds[product % 2]}/11{product}_{n}.JPG") for product in products for n in range(3)
        ]
        pictures(*(file for _, file in files))
        rows = (
            f"{row} {product} {product % 2 + 1} {file}" for row, (product, file) in enumerate(files, start=1)
        )
        table(f"Ebay_{side}.txt", "image_id class_id super_class_id path", *rows)
    assert "-v Ebay_test.txt" in refusal(capsys)
    assert "--label-column" not in refusal(capsys, "-v Ebay_test.txt")  # the test set has other products
    assert trained("-v Ebay_test.txt --label-column super_class_id") == (12, 6, kinds)


def test_state_farm_distracted_drivers():
    rows = [(f"p{n % 4:03}", f"c{k}", f"img_{k}{n}.jpg") for k in range(3) for n in range(8)]
    pictures(
        *(f"imgs/train/{name}/{file}" for _, name, file in rows), "imgs/test/img_1.jpg", "imgs/test/img_2.jpg"
    )
    table("driver_imgs_list.csv", "subject,classname,img", *map(",".join, rows))
    table("sample_submission.csv", "img,c0,c1,c2", "img_1.jpg,0.1,0.1,0.1", "img_2.jpg,0.1,0.1,0.1")
    assert trained("--val-split 0.25 --group-by subject") == (18, 6, ["c0", "c1", "c2"])
    held_out = {row["path"].rpartition("/")[2] for row in csv_rows("run/split.csv") if row["split"] == "val"}
    assert len({subject for subject, _, file in rows if file in held_out}) == 1


def test_omniglot(capsys):
    for side, alphabets in (("background", ["Greek", "Latin"]), ("evaluation", ["Angelic", "Tibetan"])):
        class_folders(f"images_{side}", [f"{name}/character0{n}" for name in alphabets for n in (1, 2)])
    assert "hold the same folders" in refusal(capsys, "--val-split 0.25 --train-split images_background")
    assert "--train-split images_background" in offered(refusal(capsys, "--val-split 0.25"))


def test_mura(capsys):
    for side, patients in (("train", range(8)), ("valid", range(8, 12))):
        parts, findings = ("ELBOW", "HAND"), ("negative", "positive")
        studies = [
            (f"{side}/XR_{parts[n % 2]}/patient{n}/study1_{findings[n // 2 % 2]}/", n) for n in patients
        ]
        files = [f"{study}image{view}.png" for study, _ in studies for view in (1, 2)]
        pictures(*files)
        table(f"{side}_image_paths.csv", *(f"MURA-v1.1/{file}" for file in files))
        table(f"{side}_labeled_studies.csv", *(f"MURA-v1.1/{study},{n // 2 % 2}" for study, n in studies))
    assert offered(refusal(capsys)) == ["--labels-from folders", "--train-split train_labeled_studies.csv"]
    assert trained("--train-split train_labeled_studies.csv -v valid_labeled_studies.csv") == (
        16,
        8,
        ["0", "1"],
    )
