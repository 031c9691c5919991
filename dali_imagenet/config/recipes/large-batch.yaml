# ResNet-50 on up to 256 GPUs. The global batch and the learning rate grow with the number of GPUs.
# Source: Goyal et al., "Accurate, Large Minibatch SGD" (2017), section 5.1.
# Published: 76.3% top-1 on ImageNet at a batch of 8,192, and 76.4% at 256.
# Reproduced: not by this project.
arch: resnet50
zero_init_residual: true
linear_init_std: 0.01
epochs: 90
batch_size: 32
lr: 0.1
lr_batch_size: 256
warmup_epochs: 5
warmup_lr: 0.1
lr_milestones: [30, 60, 80]
momentum: 0.9
nesterov: true
weight_decay: 1.0e-4
no_decay: norms
