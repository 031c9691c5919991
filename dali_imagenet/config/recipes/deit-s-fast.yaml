# DeiT-Small for the compute of 100 epochs, with small images and weak augmentation first (EfficientTrain++).
# Source: _ET_pp_main_deitS.py with --epoch 100, and the defaults of main_buffer.py, in LeapLabTHU/EfficientTrain.
# Published: 79.9% top-1 on ImageNet, for a third of the compute of deit-s.
# Reproduced: not by this project.
# Differences: the source augments at 224 px and then shrinks with Lanczos, and we crop at the small size.
# It enlarges the position embeddings between stages, and we keep them at full size and shrink them in each
# step. It validates at each stage's size, and has one more epoch at 224 px, and one fewer at 192.
arch: timm:deit_small_patch16_224
drop_path: 0.05  # the source's 0.1 for the compute of 200 epochs, in proportion
epochs: 234  # 108 at 96 px, 78 at 160, 28 at 192 and 20 at 224
early_crop_sizes: [96, 160, 160, 192]
batch_size: 256
global_batch_size: 4096
precision: auto
optimizer: adamw
lr: 4.0e-3
lr_batch_size: 4096
schedule: compute-cosine
warmup_epochs: 108  # a fifth of the compute
min_lr: 1.0e-6
weight_decay: 0.05
no_decay: norms-and-biases
clip_grad: 5.0
label_smoothing: 0.1
auto_augment: randaugment
randaugment_start: 0
randaugment_magnitude: 9
mixup: 0.8
cutmix: 1.0
random_erase: 0.25
erase_mode: pixel
interpolation: bicubic
crop_size: 224
val_size: 256
