"""Tiny models that timm and transformers themselves save, and a Hub on loopback that serves them."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

CLASSES = ["red", "blue", "green"]  # not in sorted order
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": 32, "patch_size": 8}
DINO = {name: value for name, value in VIT.items() if name != "intermediate_size"}


def shaken(model):
    """With no two tensors alike, so that a wrong pair shows in the logits."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() < 2 else 0.02)
    return model.eval()


def save_timm(folder, name="test_resnet", labels=CLASSES, **arguments):
    channels = arguments.get("in_chans", 3)
    cfg = {"input_size": (channels, 32, 32), "crop_pct": 0.8, "test_input_size": (channels, 48, 48)}
    cfg |= {"mean": (0.2, 0.4, 0.6)[:channels], "std": (0.5, 0.3, 0.2)[:channels]}
    model = shaken(timm.create_model(name, num_classes=len(labels), pretrained_cfg_overlay=cfg, **arguments))
    save_for_hf(model, folder, {"label_names": labels}, arguments, safe_serialization=True)
    return model


def save_transformers(folder, model="ViTForImageClassification", processor="ViT", fields=VIT, **processing):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, model)
    made = shaken(kind(kind.config_class(**fields, id2label=dict(enumerate(CLASSES)))))
    made.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**{"size": 32, **processing}).save_pretrained(folder)
    return made


def timms_logits(name, paths, mode="RGB"):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    with torch.no_grad():
        return model(torch.stack([transform(Image.open(path).convert(mode)) for path in paths]))


def transformers_logits(name, paths):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    images = [Image.open(path).convert("RGB") for path in paths]
    with torch.no_grad():
        return model(
            **transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
        ).logits


def our_logits(loaded, paths):
    with torch.no_grad():
        return loaded.model(torch.stack([loaded.transform(Image.open(path)) for path in paths]))


class _Hub(BaseHTTPRequestHandler):
    """Serves the folders of `server.root` as owner/NAME. owner/gated needs the token "granted"."""

    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/")
        path, content, headers = Path(self.server.root, name, file), b"", {"X-Repo-Commit": "1" * 40}
        self.server.requests.append((self.command, file))
        if name == "gated" and self.headers["Authorization"] != "Bearer granted":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not path.parent.is_dir():
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", "v1"):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not path.is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, content = 200, path.read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port, cache):
    """Make huggingface_hub use this port of loopback and this cache, here and in child processes."""
    from huggingface_hub import constants

    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    for name, value in {**settings, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, name, value)
    variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": cache, "HF_TOKEN": "none", "HF_HUB_OFFLINE": 0}
    for name, value in {**variables, "HF_HUB_DISABLE_TELEMETRY": 1, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))


@contextmanager
def serving(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.root, server.requests = root, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
