# ResNet-20 on MNIST, which takes minutes on a CPU.
# Source: this project. The model is from He et al. (2016), and the schedule is torch's OneCycleLR.
# Published: nothing to reproduce. This recipe has not been run on MNIST.
arch: resnet20
epochs: 5
batch_size: 128
global_batch_size: 128
precision: auto
lr: 0.2
lr_batch_size: 128
schedule: one-cycle
momentum: 0.9
nesterov: true
weight_decay: 5.0e-4
no_decay: norms-and-biases
label_smoothing: 0.1
crop_size: 28
val_size: 28
crop_padding: 2
flip: false
mean: [0.131, 0.131, 0.131]
std: [0.308, 0.308, 0.308]
