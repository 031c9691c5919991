"""Tiny texts and recordings, in the layouts of Penn Treebank and AN4."""

import numpy as np

TEXT_FLAGS = [
    "--dnn",
    "lstm",
    "--dataset",
    "ptb",
    "--model-kwargs",
    "hidden_size=16",
    "dropout=0.1",
    "--lr",
    4,
]
SPEECH_FLAGS = [
    "--dnn",
    "lstman4",
    "--dataset",
    "an4",
    "--model-kwargs",
    "hidden_size=16",
    "layers=2",
    "channels=2",
]
_PITCHES = {"A": 500, "B": 2000, " ": 5000}


def write_text(folder):
    """After "and", only the word before tells what follows. That takes a state, if a batch is one word."""
    folder.mkdir()
    (folder / "ptb.train.txt").write_text(" up and down and \n" * 120)
    (folder / "ptb.valid.txt").write_text(" up and down and \n" * 61 + " up \n")
    return folder


def write_speech(folder):
    """Each character is a tone. The folder has both layouts, under sphinx/ and manifests/."""
    import soundfile

    sphinx, manifests = folder / "sphinx", folder / "manifests"
    for made in (sphinx / "etc", sphinx / "wav/speaker", manifests):
        made.mkdir(parents=True)
    texts = ["A", "B", "AB", "BA", "A B", "B A", "AB A", "B BA"]
    for split, other_name, own in (("train", "train", texts * 2), ("test", "val", texts[1:])):
        names = [f"{split}{number}" for number in range(len(own))]
        for name, text in zip(names, own, strict=True):
            pitches = np.repeat([0, *(_PITCHES[letter] for letter in text), 0], 1280)
            soundfile.write(
                sphinx / f"wav/speaker/{name}.wav", np.sin(pitches.cumsum() * np.pi / 8000) / 4, 16000
            )
            (manifests / f"{name}.txt").write_text(text.lower())
        lines = (f"<s> {text} </s> ({name})\n" for name, text in zip(names, own, strict=True))
        (sphinx / f"etc/an4_{split}.transcription").write_text("".join(lines))
        (sphinx / f"etc/an4_{split}.fileids").write_text("".join(f"speaker/{name}\n" for name in names))
        rows = (f"{sphinx.absolute()}/wav/speaker/{name}.wav,{name}.txt\n" for name in names)
        (manifests / f"an4_{other_name}_manifest.csv").write_text("".join(rows))
    return folder
