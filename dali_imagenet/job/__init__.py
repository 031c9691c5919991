"""The ImageNet job: from settings to a Trainer, and the files that it leaves."""
