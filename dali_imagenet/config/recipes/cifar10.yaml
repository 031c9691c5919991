# ResNet-20 on CIFAR-10. Use -a for the deeper models, resnet32 to resnet110.
# Source: He et al., "Deep Residual Learning for Image Recognition" (2016), section 4.2.
# Published: 91.25% top-1; 92.49%, 92.83%, 93.03% and 93.39% at depths 32, 44, 56 and 110.
# Reproduced: not by this project.
# Differences: each channel is normalized, while the paper subtracts the mean image.
arch: resnet20
epochs: 164  # 64,000 steps
batch_size: 128
global_batch_size: 128
lr: 0.1
lr_batch_size: 128
lr_milestones: [82, 123]
momentum: 0.9
weight_decay: 1.0e-4
crop_size: 32
val_size: 32
crop_padding: 4
mean: [0.491, 0.482, 0.447]
std: [0.247, 0.243, 0.262]
