# A pretrained CNN or ViT on your own photographs, from a few hundred images up.
# Source: this project. The probed head is LP-FT's (Kumar et al., 2022), and the layer decay is timm's.
# Published: nothing to reproduce; docs/finetuning.md has this project's measurement.
arch: timm:resnet18.a1_in1k
pretrained: true
published_preprocessing: true
epochs: 10
batch_size: 32
global_batch_size: 32
precision: auto
probe_head: true
freeze_bn: true
optimizer: lamb
lr: 0.005
max_step_change: 0.15
layer_decay: 0.75
schedule: cosine
warmup_epochs: 0.5
weight_decay: 0.01  # on every tensor, since LAMB scales only the steps of those with a weight decay
label_smoothing: 0.0  # to undo the probe's confidence, the first steps would distort the backbone
crop_area: [0.35, 1.0]
