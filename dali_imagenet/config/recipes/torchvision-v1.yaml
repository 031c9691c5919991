# The classic 90 epochs of ResNet-50.
# Source: the defaults of references/classification/train.py in pytorch/vision, on 8 GPUs.
# Published: 76.1% top-1 on ImageNet (ResNet50_Weights.IMAGENET1K_V1).
# Reproduced: not by this project.
arch: resnet50
epochs: 90
batch_size: 32
global_batch_size: 256
lr: 0.1
lr_batch_size: 256
lr_step_size: 30
momentum: 0.9
weight_decay: 1.0e-4
